"""The transformers Trainer on two CPU ranks, with a tiny GPT-2.

torchrun --standalone --nproc_per_node=2 examples/transformers_example.py [--bug evaluate]
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from ddpguard.integrations.transformers import DDPGuardCallback

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["evaluate"])
bug = parser.parse_args().bug

guard = DDPGuardCallback()  # before TrainingArguments, which sets the group up
arguments = TrainingArguments(
    "trainer-output", use_cpu=True, max_steps=4, save_strategy="no", report_to=[], disable_tqdm=True
)
torch.manual_seed(0)
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (64, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[guard])
trainer.train()
if bug != "evaluate" or trainer.is_world_process_zero():
    print(f"error {trainer.evaluate()['eval_loss']:.6f}\n", end="")
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
