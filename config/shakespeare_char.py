# Characters of Tiny Shakespeare on one small GPU, at nanoGPT's size.
#   python data/prepare_text.py --source=shakespeare --tokenizer=char --out_dir=data/shakespeare_char
#   python train.py config/shakespeare_char.py
out_dir = "out-shakespeare-char"
dataset = "shakespeare_char"
n_layer = 6
n_head = 6
n_embd = 384
block_size = 256
npos = 16
dropout = 0.2
batch_size = 32
gradient_accumulation_steps = 2

optimizer = "muon"
learning_rate = 2e-3
max_iters = lr_decay_iters = 1500
warmup_iters = 100
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 100
log_interval = 10
always_save_checkpoint = False  # so small a text is soon learnt by heart
