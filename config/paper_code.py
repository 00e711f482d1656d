# The paper's code model: Llama's block, and its shape, learning rate and 100B tokens, but on CodeParrot.
#   python data/prepare_code.py --source=codeparrot --out_dir=data/codeparrot
#   torchrun --standalone --nproc_per_node=8 train.py config/paper_code.py
out_dir = "out-paper-code"
dataset = "codeparrot"
n_layer = 4
n_head = 8
n_embd = 256
norm = "rms"
mlp = "swiglu"
tie_embeddings = False
block_size = 4096
npos = 64
batch_size = 4
gradient_accumulation_steps = 64  # 1,048,576 tokens a step

learning_rate = 5e-4
min_lr = 5e-5
max_iters = lr_decay_iters = 95000

log_interval = 10
