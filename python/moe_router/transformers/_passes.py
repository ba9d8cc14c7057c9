"""What a forward pass was given: its tokens, and which of them are padding."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from moe_router._torch.checkpoints import callers
from moe_router.transformers._ids import NO_TOKEN, in_beam_search

_GENERATE_MODULE = "transformers.generation.utils"


@dataclass(eq=False)
class Pass:
    """One call of a model. The tensors are [batch, positions]."""

    shape: tuple[int, ...] | None = None
    """None if it got neither token ids nor their embeddings, as a vision tower doesn't."""
    token_ids: Tensor | None = None
    mask: Tensor | None = None
    is_image: Tensor | None = None
    """ERNIE-VL gives these tokens to a second router."""
    calls: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(
        cls, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Pass | None
    ) -> Pass:
        """A multimodal model passes its text model only embeddings, so `outer` fills the gaps."""
        given = {**dict(zip(_parameters(model), args, strict=False)), **kwargs} if args else kwargs
        token_ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
        if (
            isinstance(token_ids, Tensor)
            and token_ids.ndim == 2
            and not token_ids.is_floating_point()
        ):
            shape = tuple(token_ids.shape)
        elif isinstance(embeddings, Tensor) and embeddings.ndim == 3:
            shape, token_ids = tuple(embeddings.shape[:2]), None
        else:
            return cls()
        if token_ids is None and outer is not None:
            token_ids = _after_a_soft_prompt(outer.token_ids, shape)
        outer = outer if outer is not None and outer.shape == shape else cls()
        mask = _last_positions(given.get("attention_mask"), shape)
        mask = outer.mask if mask is None else mask
        return cls(
            shape,
            token_ids,
            _from_4d_mask(given, shape) if mask is None else mask,
            _last_positions(given.get("moe_mm_token_type_ids"), shape),
        )

    def mask_for(self, router: str, num_tokens: int) -> Tensor | None:
        """Flat, for the tokens that this router got."""
        if self.mask is None or self.mask.numel() == num_tokens:
            return None if self.mask is None else self.mask.flatten()
        if self.is_image is None:
            return None
        own = self.mask[self.is_image.to(self.mask.device) == (".vision_moe." in router)]
        return own if len(own) == num_tokens else None


class Generation:
    """Learns from the running `generate` what it does not tell the model."""

    def __init__(self) -> None:
        self._unfinished: Tensor | None = None

    def complete(self, step: Pass) -> None:
        """`generate` pads the sequences that have ended, but leaves that padding unmasked."""
        name, state = _decoding_loop()
        if step.shape is None or not name:
            return
        if step.mask is None:  # flex attention's is no tensor
            step.mask = _last_positions(
                state.get("model_kwargs", {}).get("attention_mask"), step.shape
            )
        if name == "_beam_search" and step.token_ids is not None:
            step.token_ids = in_beam_search(step.token_ids)
        before, now = self._unfinished, state.get("unfinished_sequences")
        self._unfinished = now
        if before is None or now is None or not state.get("has_eos_stopping_criteria"):
            return
        if len(before) == len(now) == step.shape[0]:
            # A sequence that has only just ended is fed its last token. A new call has all ones.
            mask = now.new_ones(step.shape, dtype=torch.bool) if step.mask is None else step.mask
            step.mask = mask.clone()
            step.mask[:, -1] &= (before | now).to(mask)


def _decoding_loop() -> tuple[str, Mapping[str, Any]]:
    for frame in callers():
        name = frame.f_code.co_name
        if name in ("_sample", "_beam_search") and frame.f_globals["__name__"] == _GENERATE_MODULE:
            return name, frame.f_locals
    return "", {}


def _parameters(model: nn.Module) -> list[str]:
    """Wrappers such as DDP take *args."""
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return names if "input_ids" in names else ["input_ids"]


def _after_a_soft_prompt(token_ids: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Prompt tuning puts embeddings that have no ids before the tokens."""
    if token_ids is None or len(token_ids) != shape[0] or token_ids.shape[1] > shape[1]:
        return None
    return nn.functional.pad(token_ids.long(), (shape[1] - token_ids.shape[1], 0), value=NO_TOKEN)


def _last_positions(mask: object, shape: tuple[int, ...]) -> Tensor | None:
    """With a cache the mask covers the earlier positions too."""
    batch, positions = shape
    if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == batch:
        return mask[:, mask.shape[1] - positions :] != 0 if mask.shape[1] >= positions else None
    return None


def _from_4d_mask(given: Mapping[str, Any], shape: tuple[int, ...]) -> Tensor | None:
    """Padding is what may not attend to itself."""
    mask, (batch, positions) = given.get("attention_mask"), shape
    if isinstance(mask, Mapping):  # by the kind of layer
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] == positions):
        return _last_positions(mask, shape)
    cache = given.get("cache", given.get("past_key_values"))
    # A static cache's mask is wider than what the cache holds, and a sliding one's narrower.
    earlier = min(0 if cache is None else int(cache.get_seq_length()), mask.shape[3] - positions)
    own = mask[:, 0].diagonal(earlier, 1, 2)
    return (own > -1e4 if own.is_floating_point() else own != 0).expand(batch, -1)
