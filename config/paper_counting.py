# Counting at the paper's size, for a GPU. Its programs are all fresh, where the paper reuses 10,000.
#   python train.py config/paper_counting.py --task_variables=3
out_dir = "out-paper-counting"
task = "counting"
task_size = 512
task_pass = 50
n_layer = 4
n_head = 4
n_embd = 256
dropout = 0.1
batch_size = 64
gradient_accumulation_steps = 1

learning_rate = 7e-5
weight_decay = 0.0
decay_lr = False
max_iters = 15625  # 100 epochs of 10,000

eval_interval = 1000
eval_iters = 20
log_interval = 100
