"""Notices when a library's code is no longer what an adapter was written for."""

from gems_dropout.fusion.reading import source


def check_unchanged(owner: type, digests: dict[str, set[str]]) -> None:
    """Each named method must have one of its digests."""
    for name, known in digests.items():
        if source.digest(getattr(owner, name, None)) not in known:
            library = owner.__module__.partition(".")[0]
            raise source.Unreadable(f"{library}'s {owner.__name__}.{name} is not the code that fuse() was written for")
