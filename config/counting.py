# Counting, in programs of up to 64 operations. It needs no data.
#   python train.py config/counting.py [--task_variables=3]
out_dir = "out-counting"
task = "counting"
task_size = 64
task_pass = 10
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
max_iters = lr_decay_iters = 1500
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
eval_iters = 25
log_interval = 100
