# Ten pairs of a key and a value, hidden in filler and asked for at the end. It needs no data.
# It trains on up to 64 tokens, and the split "longer" has 16,384.
#   python train.py config/needle.py
out_dir = "out-needle"
task = "needle"
task_size = 64
task_ramp = 500  # the lookup is learnt only while examples are short and have few pairs
length_correction = True
npos = 16
rel_max = 31  # for --pos=rel: training must reach its last row
n_layer = 2
n_head = 2
n_embd = 64
init_std = 0.05
batch_size = 16
gradient_accumulation_steps = 2

optimizer = "muon"
learning_rate = 2.5e-3
weight_decay = 0.0
max_iters = lr_decay_iters = 800
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 800
eval_iters = 10  # 160 examples of "id", and three of "longer"
log_interval = 100
