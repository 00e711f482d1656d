# Recall by count: the value that a name got in its n-th last assignment, among 40. It needs no data.
#   python train.py config/recall.py
out_dir = "out-recall"
task = "recall"
task_size = 40
task_ramp = 300  # a longer one brings the far questions only once attention is too sharp to learn them
npos = 16
n_layer = 2
n_head = 2
n_embd = 64
init_std = 0.05
batch_size = 16
gradient_accumulation_steps = 2

optimizer = "muon"
learning_rate = 1.5e-3
weight_decay = 0.0
max_iters = lr_decay_iters = 1500
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
eval_iters = 25
log_interval = 100
