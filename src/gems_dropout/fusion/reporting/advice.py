"""What a user can do about each kind of obstacle."""

# By a part of the obstacle's words. The first that fits is given.
BY_WORDS = {
    "fuse() again": "",
    "is not compiled": "",
    "Inductor has all": "",
    "native replayer": "Run `gems-dropout build`",
    "attention's own kernel": "Use enable(attention=True) to have SDPA's served",
    "out of reach": "It needs nothing, since it saves no mask",
    "excluded": "Take it out of exclude to fuse it",
    "has not been called": "Call fuse(model)",
    "under torch.compile": "Use enable(compiled=True) there, or fuse without compiling",
    "hooked": "Remove the hook, or put it on the module that is fused",
    "dropped samples": "Give the branch ops that treat each sample alone",
    "no pattern fits": "Let its result go straight to a residual add, or take it from an activation",
    "in place": "Set inplace=False",
    "KV cache": "Pass use_cache=False in training",
    "cuDNN": "",
    "none of its tensors": "",
    "replaced": "Undo the replacement to fuse it",
    "stock is quicker": "It needs nothing",
    "mode or transform": "Call it on plain tensors, outside any mode",
    "compiled or loaded": "Run `gems-dropout check`",
}
_OTHERWISE = "Use enable() to have its dropout served all the same"


def explained(place: str | None, obstacle: str) -> str:
    advice = next((each for words, each in BY_WORDS.items() if words in obstacle), _OTHERWISE)
    return f"{place}: " * bool(place) + obstacle + f". {advice}" * bool(advice)
