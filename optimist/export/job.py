"""`optimist export`, from the choice of a format to the upload."""

from optimist.export.folder import export_folder
from optimist.export.request import ExportRequest
from optimist.storage.hub_upload import Repository


def export(request: ExportRequest, push: str | None, public: bool) -> None:
    repository = Repository(push, public) if push else None
    if repository:
        repository.check()
    if request.form == "gguf":
        from optimist.export.gguf.writer import export_gguf  # it needs an extra

        written = export_gguf(request)
    else:
        written = export_folder(request, must_be_portable=bool(repository))
    if repository:
        repository.upload(written)
