"""TRL's GRPOTrainer, with rollout as its generator. It needs ``pip install trl``.

python examples/trl_grpo.py [STEPS]
"""

import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rollout


def generate(prompts, trainer):
    """A ``rollout_func``. TRL repeats each prompt for its group, and the engine reads it once."""
    args, tokenizer = trainer.args, trainer.processing_class
    if args.repetition_penalty != 1 or args.generation_kwargs:
        raise ValueError("repetition_penalty and generation_kwargs need a logits processor here")
    if isinstance(prompts[0], str):
        ids = tokenizer(prompts)["input_ids"]
    else:
        ids = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, **trainer.chat_template_kwargs
        )["input_ids"]
    out = rollout.generate(
        trainer.model,
        ids,
        max_new_tokens=args.max_completion_length or sys.maxsize,  # it is cut to the context
        temperature=args.temperature,
        top_k=args.top_k or None,
        top_p=args.top_p,
        min_p=args.min_p,
        stop_tokens=trainer.eos_token_ids,
    )
    logprobs = [x[:n].tolist() for x, n in zip(out.sampling_logprobs, out.lengths, strict=True)]
    return {"prompt_ids": ids, "completion_ids": out.completions, "logprobs": logprobs}


def brevity(completions, **_):
    return [-len(messages[0]["content"]) / 100 for messages in completions]


if __name__ == "__main__":
    questions = ["Why is the sky blue?", "What is a prime?", "How do bees find flowers?"]
    GRPOTrainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        rollout_func=generate,
        reward_funcs=brevity,
        train_dataset=Dataset.from_list(
            [{"prompt": [{"role": "user", "content": text}]} for text in questions]
        ),
        args=GRPOConfig(
            "outputs/trl",
            max_steps=int((sys.argv[1:] or [10])[0]),
            max_completion_length=48,
            learning_rate=3e-5,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
        ),
    ).train()
