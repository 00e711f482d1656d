# Selective copy of 32 letters among 32 blanks. It needs no data.
#   python train.py config/selective_copy.py
out_dir = "out-selective_copy"
task = "selective_copy"
task_size = 32
task_ramp = 700
npos = 64  # more than the letters to copy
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
