# Teach GPT-2 CoPE on Tiny Shakespeare, in a few minutes on a CPU. Add --pos=abs for the same without CoPE.
#   pip install -e ".[hf]"
#   python data/prepare_text.py --source=shakespeare --out_dir=data/shakespeare
#   python train.py config/finetune_gpt2.py
out_dir = "out-finetune-gpt2"
init_from = "gpt2"
dataset = "shakespeare"
block_size = 256
batch_size = 1
gradient_accumulation_steps = 1

learning_rate = 1e-4
weight_decay = 0.0
max_iters = lr_decay_iters = 20
warmup_iters = 2
schedule = "linear"
flat_fraction = 0.4
min_lr = 0.0

eval_interval = 20
eval_iters = 8
log_interval = 5
