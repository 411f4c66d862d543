"""How a checkpoint generates, as the content of its export's generation_config.json."""

from optimist.data.finetune.templates import PromptTemplate
from optimist.model.loading.saved_model import SavedModel
from optimist.model.sampling import Sampling, with_stop_ids
from optimist.model.spec import Origin
from optimist.utils import console

_NOT_APPLIED = ("typical_p", "num_beams")


def generation_settings(saved: SavedModel, template: PromptTemplate) -> dict:
    """The base's, with the tokens that end a reply added to those that stop generation."""
    tokenizer = template.tokenizer
    settings = with_stop_ids(_base_settings(saved), sorted({tokenizer.eos_id, *template.stop_ids}))
    return {"bos_token_id": tokenizer.bos_id, **settings}


def default_sampling(saved: SavedModel, template: PromptTemplate, must_sample: bool = False) -> Sampling:
    settings = generation_settings(saved, template) | ({"do_sample": True} if must_sample else {})
    if ignored := [name for name in _NOT_APPLIED if settings.get(name) not in (None, 0, 1, [])]:
        console.warn(f"the model's generation settings have {' and '.join(ignored)}, which Optimist does not apply.")
    return Sampling.from_generation_config(settings, is_stated=bool(_base_settings(saved)))


def _base_settings(saved: SavedModel) -> dict:
    settings = saved.spec.origin.generation
    if not settings and saved.adapter and saved.source.weights:  # an adapter without any has its base's
        return Origin.from_checkpoint(saved.source.weights.folder).generation
    return settings
