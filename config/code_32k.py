# 32,768 tokens of code a window, each split over four of eight GPUs. NOT YET RUN: its learning rate is untuned.
#   python data/prepare_code.py --source=codeparrot --out_dir=data/codeparrot
#   torchrun --standalone --nproc_per_node=8 --shutdown-timeout=600 train.py config/code_32k.py
# The flag lets a save finish after a signal. torch 2.11 lacks it: drop it, and signal a rank, not torchrun.
#
# Memory of a rank, which holds 32,768 / 4 = 8,192 tokens in bfloat16, as worked out and not measured:
#   weights, gradients, optimizer and half-precision copies: 322M x 18 bytes                 5.8 GB
#   activations: 24 layers x 8,192 tokens x 50 x 1,024 bytes                                10.1 GB
#   gathered keys and values: 24 x 32,768 x 2 x 256 x 2 bytes                                0.8 GB
#   one chunk of logits, 2 ** 27 x 10 bytes, and the output layer's float32 gradient         1.6 GB
# That is about 18 GB. With sequence_parallel=1 it would be about 48 GB.
out_dir = "out-code-32k"
dataset = "codeparrot"
n_layer = 24
n_head = 16
n_kv_head = 4
n_embd = 1024
norm = "rms"
mlp = "swiglu"
mlp_width = 2816
block_size = 32768
npos = 16
mask_documents = True
sequence_parallel = 4
batch_size = 1
gradient_accumulation_steps = 16  # 524,288 tokens a step

optimizer = "muon"
learning_rate = 1e-3
max_iters = lr_decay_iters = 19000
warmup_iters = 200
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 500
eval_iters = 32
keep_interval = 2000
log_interval = 10
