"""What can be told of a model of transformers from its class and its config."""

import inspect
from dataclasses import dataclass
from typing import Any

from ..core.errors import ConfigError
from ..transforms.batching.packed_rows import BOUNDS

# The classes that wrap a model, by name since they may not be installed, and where they hold it.
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
}
_RECURRENT_LAYERS = ("linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding", "recurrent")
# They take `position_ids`, and make their attention mask without them.
_BLIND_TO_POSITIONS = ("openai-gpt",)
_PASSED_ON = (*BOUNDS, "shift_labels", "num_items_in_batch")  # to what the model calls


@dataclass(frozen=True)
class Known:
    """`parameters` are those of its class in transformers, and `is_stock` if that one runs."""

    model: Any
    parameters: frozenset[str]
    is_stock: bool
    has_soft_prompt: bool

    @property
    def is_causal(self) -> bool:
        return bool(self.model.can_generate() and not self.model.config.is_encoder_decoder)

    @property
    def uses_flash_attention(self) -> bool:
        return "flash" in str(self.model.config.get_text_config()._attn_implementation)

    @property
    def rope_index(self) -> Any:
        """Its own function for the positions of pictures' tokens, if it has one."""
        holders = self.model, self.model.base_model
        return next((x.get_rope_index for x in holders if hasattr(x, "get_rope_index")), None)

    @property
    def make_masks(self) -> Any:
        """Its own function for attention masks, as Gemma has to let a picture see all of itself."""
        make = getattr(self.model, "create_masks_for_generate", None)
        return make if make and "cache" in inspect.signature(make).parameters else None

    def wants(self, name: str, value: Any) -> bool:
        is_named = name in self.parameters and not isinstance(value, list)
        return is_named or name in _PASSED_ON or isinstance(value, bool) or not self.is_stock

    def refuse_if_it_leaks(self, has_own_mask: bool) -> None:
        config = self.model.config.get_text_config()
        layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", ())
        if kinds := [kind for kind in _RECURRENT_LAYERS if kind in layers]:
            why = f"its {kinds[0]} layers carry each sample on into the next"
        elif has_own_mask or not self.is_stock:
            return
        elif self.has_soft_prompt:
            why = "a learned prompt stands before only the first"
        elif "position_ids" not in self.parameters or config.model_type in _BLIND_TO_POSITIONS:
            why = "its attention does not keep them apart"
        else:
            return
        raise ConfigError(
            f"{type(self.model).__name__} ({self.model.config.model_type}) cannot take packed rows "
            f"of samples: {why}. Leave pack() out, and let batch() pad them"
        )


def known_as(wrapped: Any) -> Known | None:
    """None unless it is a model of transformers, or of a subclass of one."""
    model = unwrapped(wrapped)
    stock = next((kind for kind in type(model).__mro__ if _is_of_transformers(kind)), None)
    if stock is None:
        return None
    forward = getattr(stock, "forward")  # noqa: B009
    prompts = getattr(unwrapped(wrapped, up_to="PeftModel"), "peft_config", {}).values()
    return Known(
        model,
        frozenset(inspect.signature(forward).parameters),
        type(model).forward is forward,
        any(config.is_prompt_learning for config in prompts),
    )


def unwrapped(model: Any, up_to: str = "") -> Any:
    for kind in type(model).__mro__:
        if kind.__name__ in _WRAPPERS and kind.__name__ != up_to:
            return unwrapped(getattr(model, _WRAPPERS[kind.__name__]), up_to)
    return model


def _is_of_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.") and "forward" in vars(kind)
