# 1.4B parameters with CoPE in every layer, on 10B tokens of FineWeb-Edu.
#   python data/prepare_text.py --source=fineweb_edu --out_dir=data/fineweb_edu
#   torchrun --standalone --nproc_per_node=8 --shutdown-timeout=600 train.py config/train_1b4.py
# A checkpoint is 11.7 GB, and after a signal torchrun waits only 30 s for it unless told otherwise.
# torch 2.11 lacks that flag: drop it, and send the signal to one of the ranks instead of to torchrun.
out_dir = "out-1b4"
dataset = "fineweb_edu"
n_layer = 26
n_head = 16
n_embd = 2048
block_size = 4096
npos = 16
recompute = True
batch_size = 4
gradient_accumulation_steps = 32  # 524,288 tokens a step

optimizer = "muon"
learning_rate = 8e-4
max_iters = lr_decay_iters = 19000
warmup_iters = 200
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
log_interval = 10
