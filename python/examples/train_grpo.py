"""TRL's GRPO, with each completion scored on the experts that generated it. Tested with TRL 1.21.

python python/examples/train_grpo.py [MODEL]
"""

import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from moe_router.transformers import Routes, patch, record, replay


class ReplayGRPOTrainer(GRPOTrainer):
    """Takes a patched model. The routes travel in TRL's batch, which it shuffles and splits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        batched_otherwise = self.use_vllm or self.use_transformers_continuous_batching
        if batched_otherwise or self.tools or self.rollout_func or self.environment_factories:
            raise ValueError("this trainer records one call of generate for each batch")

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        with record(self.model) as self.routes:
            return super()._generate_single_turn(*args, **kwargs)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"routes": self.routes.to_tensor()}

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        self.routes = Routes.from_tensor(model, inputs["routes"])
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, tokens: Any, mask: Any, keep: int, batch_size: Any = None, **options: Any
    ) -> Any:
        """Scores the old policy too, and with PEFT the reference, which is the same model."""
        score = super()._get_per_token_logps_and_entropies
        if model is self.ref_model:
            return score(model, tokens, mask, keep, batch_size, **options)
        if options.get("images") is not None:
            raise ValueError("this trainer takes no images")
        size, parts = batch_size or len(tokens), []
        for start in range(0, len(tokens), size):
            rows = slice(start, start + size)
            with replay(model, self.routes[rows, : tokens.shape[1]]) as drift:
                parts.append(score(model, tokens[rows], mask[rows], keep, **options))
            self._metrics["train" if model.training else "eval"]["drift"].append(drift.rate)
        # TRL asks for entropies and the auxiliary loss only of a whole micro-batch.
        return torch.cat([logps for logps, *_ in parts]), *parts[0][1:]


def shorter_is_better(completions: list[str], **_: Any) -> list[float]:
    return [-float(len(text)) for text in completions]


def main(name: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    patch(model)
    prompts = ["The capital of France is", "A mixture-of-experts layer sends each token to"]
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            max_steps=2,
            per_device_train_batch_size=4,
            num_generations=2,
            max_completion_length=12,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
        )
        ReplayGRPOTrainer(
            model,
            shorter_is_better,
            settings,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]),
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
