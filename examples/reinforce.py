"""Train a model to like the digit 7. Usage: python examples/reinforce.py [MODEL] [LEARNING_RATE]

trtgen samples the answers, and torch learns from their rewards with REINFORCE.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from trtgen import Generator

PROMPT = "My lucky number is"
NUM_ROUNDS = 12
SAMPLING = {"n": 32, "max_new_tokens": 4, "min_new_tokens": 4, "temperature": 1, "top_k": 0}

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
learning_rate = float(sys.argv[2]) if len(sys.argv) > 2 else 1e-5
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
optimizer = torch.optim.Adam(model.parameters(), learning_rate)


def train(prompt, answers, rewards):
    """Make the answers that did better than the average more likely, and the others less."""
    tokens = torch.tensor([prompt + answer for answer in answers], device=device)
    logprobs = model(tokens).logits[:, len(prompt) - 1 : -1].log_softmax(-1)
    likelihoods = logprobs.gather(-1, tokens[:, len(prompt) :, None]).sum((1, 2))
    loss = -(likelihoods * (rewards - rewards.mean())).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


with Generator(name, max_context=64, max_batch=32) as generator:
    prompt = generator.encode(PROMPT)
    for number in range(1, NUM_ROUNDS + 1):
        results = generator.generate(prompt, seed=number, **SAMPLING)
        rewards = torch.tensor([float("7" in result.text) for result in results], device=device)
        print(f"Round {number}: reward {rewards.mean():.2f}", flush=True)

        generator.sleep()  # The trainer can now use the generator's memory.
        train(prompt, [result.token_ids for result in results], rewards)
        torch.cuda.empty_cache()
        generator.wake()
        generator.update_weights(model.state_dict())
