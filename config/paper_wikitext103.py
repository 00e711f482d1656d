# The paper's WikiText-103 model: its shape, batch, cap and 100 epochs. The rate and dropout are our choice.
#   python data/prepare_text.py --source=wikitext103 --out_dir=data/wikitext103
#   torchrun --standalone --nproc_per_node=8 train.py config/paper_wikitext103.py
out_dir = "out-paper-wikitext103"
dataset = "wikitext103"
n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024
npos = 64
dropout = 0.1
batch_size = 8
gradient_accumulation_steps = 8

learning_rate = 2.5e-4
min_lr = 0.0
max_iters = lr_decay_iters = 180000

log_interval = 10
always_save_checkpoint = False
