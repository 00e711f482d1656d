# Selective copy at the paper's size, for a GPU. It needs no data. The batch and the rate are our choice.
#   python train.py config/paper_selective_copy.py
out_dir = "out-paper-selective-copy"
task = "selective_copy"
task_size = 256
n_layer = 2
n_head = 2
n_embd = 64
npos = 320  # more than the tokens to copy
batch_size = 16
gradient_accumulation_steps = 1

learning_rate = 3e-4
min_lr = 0.0
max_iters = lr_decay_iters = 100000

eval_interval = 5000
log_interval = 100
