"""The config keys that determine how the model is loaded and which of its parameters are trained."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from packtrain.config.schema.base import (
    BaseConfig,
    Fraction,
    Integer,
    InvalidKeyError,
    NonEmptyStr,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)


class BitsAndBytesSettings(BaseConfig):
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    """Select the data type of 4-bit weights."""
    bnb_4bit_use_double_quant: bool = True
    """Also quantize the per-block scales (double quantization)."""
    llm_int8_skip_modules: tuple[NonEmptyStr, ...] = ()
    """Leave these modules unquantized. The LM head is never quantized."""


def compile_parameter_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a `pattern` of `unfrozen_parameters`. As in axolotl, a dot is literal unless `+` follows it."""
    return re.compile(re.sub(r"(?<!\\)\.(?!\+)", r"\\.", pattern))


class ModelConfig(BaseConfig):
    overrides_of_model_config: dict[NonEmptyStr, Any] = Field(default_factory=dict)
    """Override these values of the model's `config.json`. `model_config` is an alias of this key."""
    unfrozen_parameters: tuple[NonEmptyStr, ...] = ()
    """Train only the parameters whose names start with a match of one of these regular expressions. With an adapter,
    they are trained in addition to it, and their modules are saved with it."""
    resize_token_embeddings_to_32x: bool = False
    """If necessary, grow the embeddings and the LM head to the tokenizer's vocabulary size, rounded up to a multiple of
    32."""
    neftune_noise_alpha: NonNegativeFloat = 0
    """Add NEFTune's uniform noise to the embeddings. Its maximum magnitude is this value divided by `sqrt(sequence
    length * hidden size)`."""

    adapter: Literal["lora", "qlora"] | None = None
    """Train a LoRA or QLoRA adapter. By default, all parameters are trained (full fine-tuning)."""
    load_in_4bit: bool | None = None
    """Quantize the frozen base weights to 4 bits (nf4). `adapter: qlora` implies this."""
    load_in_8bit: bool = False
    """Quantize the frozen base weights to int8."""
    bnb_config_kwargs: BitsAndBytesSettings = BitsAndBytesSettings()
    """Configure bitsandbytes quantization with these settings."""
    lora_r: PositiveInt = 8
    """The LoRA matrices have this rank."""
    lora_alpha: PositiveFloat = 8
    """The adapter's output is scaled by `lora_alpha / lora_r`."""
    lora_dropout: Fraction = 0
    """Apply dropout with this probability to the adapter's input."""
    lora_target_linear: bool = False
    """Apply LoRA to every linear layer of the text decoder except the LM head."""
    lora_target_modules: tuple[NonEmptyStr, ...] | NonEmptyStr | None = None
    """Apply LoRA to these modules, given as a list of names or as one regular expression. If no target is set, peft's
    default for the architecture applies."""
    lora_target_parameters: tuple[NonEmptyStr, ...] = ()
    """Apply LoRA to these parameters, which are not modules of their own, such as `experts.down_proj`."""
    lora_modules_to_save: tuple[NonEmptyStr, ...] = ()
    """Fully train these modules, and save them with the adapter."""
    lora_model_dir: NonEmptyStr | None = None
    """Continue training this existing adapter. Its saved rank, target modules and other settings apply."""
    peft_use_dora: bool = False
    """Use DoRA, which also trains a magnitude vector for each adapted weight."""
    peft_use_rslora: bool = False
    """Use rank-stabilized LoRA, which scales the adapter's output by `lora_alpha / sqrt(lora_r)`."""
    peft_layers_to_transform: tuple[Annotated[Integer, Field(ge=0)], ...] = ()
    """Apply LoRA only to the decoder layers with these indices. The default is all layers."""
    peft_layers_pattern: tuple[NonEmptyStr, ...] = ()
    """Name the module list that holds the decoder layers, such as `layers`, if peft does not find it."""
    peft_init_lora_weights: bool | Literal["gaussian"] = True
    """Select how the LoRA matrices are initialized. A is drawn from a uniform distribution with `true` and from a
    normal distribution with `gaussian`, and B is zero in both cases. `false` also initializes B randomly."""
    loraplus_lr_ratio: PositiveFloat | None = None
    """Use LoRA+, in which the learning rate of the B matrices is this multiple of that of the A matrices."""

    @model_validator(mode="after")
    def _validate_adapter_options(self) -> Self:
        if self.adapter == "qlora" and (self.load_in_4bit is False or self.load_in_8bit):
            raise InvalidKeyError("adapter", "qlora needs 4-bit weights. Set load_in_4bit: true, or use adapter: lora.")
        for key in ("load_in_4bit", "load_in_8bit"):
            if getattr(self, key) and not self.adapter:
                raise InvalidKeyError(key, f"{key} freezes the weights, so nothing would train. Set adapter: lora.")
        if self.lora_model_dir and not self.adapter:
            raise InvalidKeyError("lora_model_dir", "lora_model_dir needs adapter: lora or qlora.")
        if self.lora_model_dir and self.unfrozen_parameters:
            message = (
                "unfrozen_parameters cannot add modules to the adapter in lora_model_dir. Merge that adapter first."
            )
            raise InvalidKeyError("unfrozen_parameters", message)
        if self.adapter and self.lora_target_parameters and (self.lora_dropout or self.peft_use_dora):
            raise InvalidKeyError("lora_target_parameters", "peft cannot adapt parameters with lora_dropout or DoRA.")
        if self.peft_use_dora and self.load_in_8bit:
            raise InvalidKeyError("peft_use_dora", "DoRA cannot run on int8 weights. Use adapter: qlora.")
        return self

    @model_validator(mode="after")
    def _validate_unfrozen_parameters(self) -> Self:
        for pattern in self.unfrozen_parameters:
            if re.search(r"\[\d*:?\d*\]$", pattern):
                message = f'"{pattern}" selects a row range, but only entire parameters can be trained.'
                raise InvalidKeyError("unfrozen_parameters", message)
            try:
                compile_parameter_pattern(pattern)
            except re.error as error:
                message = f'"{pattern}" is not a valid regular expression: {error}.'
                raise InvalidKeyError("unfrozen_parameters", message) from None
        return self

    @property
    def quantization(self) -> Literal["nf4", "int8"] | None:
        if self.load_in_4bit or self.adapter == "qlora":
            return "nf4"
        return "int8" if self.load_in_8bit else None
