"""Defines the interface of a module replacement, and applies and reverts replacements on one model instance."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel


class ModelPatch(ABC):
    """One kind of module replacement. It changes model instances only, never a library's classes or globals."""

    @abstractmethod
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        """Return whether this patch applies to `module`, a submodule of `model`."""

    @abstractmethod
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        """Return a replacement that shares the parameters of `module`, or change `module` in place and return it."""

    def revert(self, module: nn.Module) -> None:  # noqa: B027
        """Undo the in-place changes that `apply` made to `module`. `PatchSet` reinstalls a replaced module itself."""


class PatchSet:
    """The modules of `model` that match `patches`, each with the first patch that matches it.

    It references the original modules and their weights, so it must be released before the model is sharded.
    """

    def __init__(self, model: PreTrainedModel, patches: Sequence[ModelPatch]) -> None:
        self.model = model
        self._targets: dict[str, tuple[ModelPatch, nn.Module]] = {}
        # Replacements are built once, so that the hooks registered on them survive `revert` and a later `apply`.
        self._replacements: dict[str, nn.Module] = {}
        self._is_applied = False
        for name, module in model.named_modules():
            if patch := next((patch for patch in patches if patch.matches(module, model)), None):
                self._targets[name] = patch, module

    def apply(self) -> None:
        if self._is_applied:
            return
        for name, (patch, module) in self._targets.items():
            replacement = self._replacements[name] if name in self._replacements else patch.apply(module, self.model)
            if replacement is not module:
                self._replacements[name] = replacement
                self._install_module(name, replacement)
        self._is_applied = True

    def revert(self) -> None:
        if not self._is_applied:
            return
        for name, (patch, module) in self._targets.items():
            patch.revert(module)
            if name in self._replacements:
                self._install_module(name, module)
        self._is_applied = False

    def _install_module(self, name: str, module: nn.Module) -> None:
        module.training = self.model.training
        self.model.set_submodule(name, module)


def create_mixin_subclass[Mixin](mixin: type[Mixin], base_class: type[nn.Module]) -> type[Mixin]:
    """Return a subclass of `mixin` and `base_class` that has the name and module of `base_class`.

    transformers writes a model's class name into saved configs, finds layers by class name, and looks up a model's
    capabilities in its module.
    """
    return type(base_class.__name__, (mixin, base_class), {"__module__": base_class.__module__})
