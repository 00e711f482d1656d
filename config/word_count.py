# Count a word in one of four sentences, from your prepared text or else from Python's manual.
#   python train.py config/word_count.py [--dataset=DIR]
out_dir = "out-word_count"
task = "word_count"
dataset = ""
task_size = 4
task_ramp = 700
npos = 16
n_layer = 2
n_head = 2
n_embd = 64
init_std = 0.05
batch_size = 8
gradient_accumulation_steps = 2

optimizer = "muon"
learning_rate = 3e-3
weight_decay = 0.0
max_iters = lr_decay_iters = 2000
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
eval_iters = 25
log_interval = 100
