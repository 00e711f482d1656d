# The n-th of six arguments, in a call that holds nested calls. It needs no data.
#   python train.py config/argument.py
out_dir = "out-argument"
task = "argument"
task_size = 6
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
max_iters = lr_decay_iters = 1000
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
eval_iters = 25
log_interval = 100
