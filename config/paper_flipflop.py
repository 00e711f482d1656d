# Flip-Flop at the paper's size, for a GPU. It needs no data.
#   python train.py config/paper_flipflop.py
out_dir = "out-paper-flipflop"
task = "flipflop"
task_size = 512
n_layer = 4
n_head = 4
n_embd = 256
batch_size = 16
gradient_accumulation_steps = 1

learning_rate = 3e-4
schedule = "linear"
warmup_iters = 0
min_lr = 0.0
max_iters = lr_decay_iters = 10000

eval_interval = 1000
log_interval = 100
