# Bytes of the running interpreter's standard library, which train.py prepares by itself.
#   python train.py
dataset = "stdlib"
n_layer = 4
n_head = 4
n_embd = 128
block_size = 64
npos = 16
batch_size = 8
gradient_accumulation_steps = 2

optimizer = "muon"
learning_rate = 4e-3
weight_decay = 0.0
beta2 = 0.99
max_iters = lr_decay_iters = 700
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 350
eval_iters = 20
log_interval = 50
