"""The base of a `CausalLM` that adapts another module: a model of transformers', or a user's own."""

from typing import Any, Self

from torch import nn

from optimist.causal_lm import CausalLM, Role


class WrappedLM(CausalLM):
    """It shares the network's submodules instead of containing it, so the parameters keep their names."""

    network: Any

    def wrap(self, network: nn.Module) -> None:
        vars(self)["network"] = network  # not as a submodule
        self._modules, self._parameters, self._buffers = network._modules, network._parameters, network._buffers
        self._non_persistent_buffers_set = network._non_persistent_buffers_set

    def get_submodule(self, target: str) -> nn.Module:
        """A submodule may have the name of one of this class's attributes."""
        return self.network.get_submodule(target)

    def output_layer(self) -> nn.Module:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        self.network.train(mode)
        self.training = mode
        return self

    def parameter_roles(self) -> dict[str, Role]:
        """Linear layers outside the blocks are matrices too, since the head is known."""
        head = {*self.output_layer().parameters()}
        roles = super().parameter_roles()
        for name, role in roles.items():
            if "lora_" in name and self.get_parameter(name).ndim == 2:
                roles[name] = "matrices"
            elif role != "vectors" and self.get_parameter(name) in head:
                roles[name] = "head"
            elif role == "head":
                roles[name] = "matrices"
        return roles
