# Characters of Tiny Shakespeare at nanoGPT's CPU size.
#   python data/prepare_text.py --source=shakespeare --tokenizer=char --out_dir=data/shakespeare_char
#   python train.py config/shakespeare_cpu.py
out_dir = "out-shakespeare-cpu"
dataset = "shakespeare_char"
n_layer = 4
n_head = 4
n_embd = 128
block_size = 64
npos = 16
batch_size = 12
gradient_accumulation_steps = 1

optimizer = "muon"
learning_rate = 4e-3
weight_decay = 0.0
beta2 = 0.99
max_iters = lr_decay_iters = 2000
warmup_iters = 20
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
eval_iters = 20
log_interval = 100
