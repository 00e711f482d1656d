out_dir = "out-selective_copy"
task = "selective_copy"
task_size = 32
n_layer = 2
n_head = 2
n_embd = 64
init_std = 0.05
batch_size = 16
gradient_accumulation_steps = 1

optimizer = "muon"
learning_rate = 4e-3
weight_decay = 0.0
max_iters = lr_decay_iters = 600
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 200
eval_iters = 10
log_interval = 100
