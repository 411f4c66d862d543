"""osoap with its preconditioner in more places. Each class is for one unsharded process, and cannot resume."""

import torch

from optim import OSoap


class TwoSided(OSoap):
    """The second moment is kept in the eigenbases of both sides of a matrix, as in SOAP."""

    def __init__(self, params, **options):
        super().__init__(params, **options)
        self.long_sides = {}

    def _precondition(self, update, grad, variance, state, group):
        def tall(matrix):
            return matrix.T if update.size(0) < update.size(1) else matrix

        size = max(update.shape)
        start = {"gram": grad.new_zeros(1, size, size), "basis": torch.eye(size).to(grad)[None]}
        side = self.long_sides.setdefault(id(state), start) | {"step": state["step"]}
        self._update_basis(tall(grad).T[None], side)
        basis = side["basis"][0]
        rotated = super()._precondition(
            *(tall(basis.T @ tall(each)) for each in (update, grad)), variance, state, group
        )
        return tall(basis @ tall(rotated))


class WithEmbedding(OSoap):
    """The embedding gets the head's preconditioner."""

    def add_param_group(self, param_group):
        super().add_param_group(param_group | {"precondition": not param_group["orthogonalize"]})
