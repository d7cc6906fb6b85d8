"""Why a call was declined, as `stats()` words it."""

SMALL = "fewer elements than min_elements"
NOTHING_TO_DRAW = "nothing to draw"
UNSUPPORTED = "unsupported arguments"
NOT_PLAIN = "special tensor or dispatch mode"
TRANSFORM = "forward AD, transform or tracer"
GRAPH_CAPTURE = "graph capture"
CHECKPOINT = "non-reentrant checkpoint"
UNWRITABLE = "cannot be written in place"
HUGE_NOISE = "more than 2 GiB of noise"
MISMATCH = "self-check found other bits"
POSTPONED = "self-check postponed for lack of memory"
KERNEL_FAILED = "a kernel could not be compiled or loaded"
CUDNN = "stock picked cuDNN, whose masks are not public: call torch.backends.cuda.enable_cudnn_sdp(False)"
MATH_ALONE = "the math backend was asked for alone"
NO_ATTENTION_KERNEL = "no attention kernel takes these arguments"
NOT_QUICKER = "stock's kernel is as quick"
CEDED = "another library has registered a kernel for it"
OTHER_THREADS = "other threads may draw too: use the native replayer, or PyTorch 2.14.1 or later"

# `stats()` shows these however the call came in, and the rest for the backend's calls.
FAULTS = (KERNEL_FAILED, OTHER_THREADS)

ALL = (
    SMALL,
    NOTHING_TO_DRAW,
    UNSUPPORTED,
    NOT_PLAIN,
    TRANSFORM,
    GRAPH_CAPTURE,
    CHECKPOINT,
    UNWRITABLE,
    HUGE_NOISE,
    MISMATCH,
    POSTPONED,
    CUDNN,
    MATH_ALONE,
    NO_ATTENTION_KERNEL,
    NOT_QUICKER,
    CEDED,
    *FAULTS,
)
