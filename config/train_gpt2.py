# GPT-2's 124M shape on 10B tokens of FineWeb. One GPU and eight make the same updates.
#   python data/prepare_text.py --source=fineweb --out_dir=data/fineweb
#   python train.py config/train_gpt2.py
#   torchrun --standalone --nproc_per_node=8 train.py config/train_gpt2.py
out_dir = "out-gpt2"
dataset = "fineweb"
n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024
npos = 16
batch_size = 12
gradient_accumulation_steps = 40  # 491,520 tokens a step

optimizer = "muon"
learning_rate = 2e-3
max_iters = lr_decay_iters = 20000
warmup_iters = 200
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
log_interval = 10
