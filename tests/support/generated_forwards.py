"""Writes random modules whose `forward` wraps dropout's patterns in all that Python has."""

import textwrap

import hypothesis.strategies as st

PRELUDE = """
import contextlib
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import StochasticDepth

SHARED = None


class Child(nn.Module):
    def __init__(self, dense, drop):
        super().__init__()
        self.dense, self.drop = dense, drop

    def forward(self, x):
        return self.drop(self.dense(x))


class Pair(Child):
    def forward(self, x):
        y = x.cos()
        x = self.drop(x)
        return x, y


class Meddler(nn.Linear):
    # It changes its parent's settings in the middle of that one's call.

    def forward(self, x):
        self.parent[0].meddle(self, (x,), None)
        return super().forward(x)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.plain, self.hooked = nn.Linear(8, 8), nn.Linear(8, 8, bias=False), Meddler(8, 8)
        self.drop, self.norm, self.rms = nn.Dropout(0.3), nn.LayerNorm(8), nn.RMSNorm(8, 1e-3)
        self.relu, self.gelu, self.relu_ = nn.ReLU(), nn.GELU(), nn.ReLU(inplace=True)
        self.again, self.drops = self.drop, nn.ModuleList([nn.Dropout(0.2), nn.Dropout(0.0)])
        self.block = nn.Sequential(self.dense, self.relu, self.drop, nn.Identity(), self.plain)
        self.table, self.tables = nn.Parameter(torch.randn(4, 8)), nn.ParameterList([torch.randn(4, 8)])
        nn.utils.parametrize.register_parametrization(self.tables, "0", nn.Dropout())
        self.child, self.pair = Child(self.dense, self.drop), Pair(self.plain, self.drop)
        self.ends, self.same = nn.Sequential(self.hooked, self.drop), nn.Identity()
        self.path = StochasticDepth(0.4, "row")
        self.softmax = nn.Softmax(-1)
        self.register_buffer("flags", torch.eye(4, 8, dtype=torch.bool))
        self.hooked.parent, self.rate = [self], 0.3
        self.register_buffer("reach", torch.tensor(1))
        self.reset()

    def reset(self):
        global SHARED
        self.yes, self.no, self.gain, self.drop.p, self.events = True, False, 0.5, self.rate, []
        self.kept, SHARED = torch.ones_like(self.table), self.table

    def meddle(self, child, arguments, output):
        self.events.append("hook")
        self.gain, self.drop.p, self.kept = -self.gain, 0.7 - self.drop.p, arguments[0].cos()

    @property
    def noise(self):
        self.events.append("noise")
        return torch.rand_like(self.table)

    def spoil(self, tensor):
        return tensor if isinstance(tensor, nn.Parameter) else tensor.mul_(0.5)

    def watch(self, tensor):
        if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            tensor.register_hook(lambda grad: grad * 0.5)


class Parent(Parts):
    def forward(self, x, r):
{parent}


class Model(Parent):
    def forward(self, x, r):
{forward}

    def helper(self, x, r=None):
        r = x.sin() if r is None else r
{helper}
"""

_VARIABLES = ("x", "r", "h", "y")
_DROPOUTS = (
    *["self.drop({})"] * 3,
    "self.again({})",
    "self.drops[0]({})",
    "self.drops[1]({})",
    "F.dropout({}, 0.4, self.training)",
    "F.dropout({}, p=self.gain * self.gain)",
    "torch.dropout({}, 0.2, True)",
)
_LINEARS = (*["self.dense({})"] * 2, "self.plain({})", "self.hooked({})", "F.linear({}, self.dense.weight)")
_ACTIVATIONS = ("self.relu({})", "self.gelu({})", "({}).relu()", "F.silu({})", "self.relu_({})")
_SUMS = ("({} + {other})", "({other} + {})", "torch.add({other}, {})", "({}).add({other})")
_NORMS = ("self.norm({})", "self.rms({})", "F.layer_norm({}, (8,), eps=self.gain * self.gain)")
_PATTERNS = ((_DROPOUTS, _SUMS, _NORMS), (_DROPOUTS, _SUMS), (_ACTIVATIONS, _DROPOUTS), (_DROPOUTS, _LINEARS))
_ENDINGS = ("self.child({})", "self.pair({})[0]", "self.ends({})", "self.same(self.child({}))")
_SCALES = (
    "({} * self.norm.weight)",
    "(self.rms.weight * {})",
    "({}).mul(self.dense.bias.view(1, 8))",
    "({} * self.gain)",
)
_PATHS = ("self.path({})",)
_PRE_NORMS = ("({0} + self.dense(self.norm({0})))", "(self.rms({0}) + {0})", "({0} * self.norm({0}))")
_BLOCKS = (
    *((_ENDINGS, _SUMS), (_ENDINGS, _SUMS, _NORMS), (_DROPOUTS, _SUMS, _PRE_NORMS), (_ENDINGS, _SUMS, _PRE_NORMS)),
    *((_LINEARS, _PATHS, _SUMS), (_LINEARS, _SCALES, _PATHS, _SUMS), (_SCALES, _PATHS, _SUMS, _PRE_NORMS)),
)
_FOLDED = (
    *(
        "({} * self.gain)",
        "(2 * {})",
        "({} / 3)",
        *_SUMS,
        "({}).unsqueeze(0).squeeze(0)",
        "({}).float()",
        "({}).tanh()",
    ),
    *(
        "({}).masked_fill(self.flags, -9.0)",
        "torch.where(~self.flags, {}, -2.0)",
        "({} * 1).masked_fill_(self.flags, 0)",
    ),
)
_SCORES = (*["({} @ self.plain.weight.T)", "torch.matmul({}, torch.cat([{other}.mT] * 2, -1))"] * 2, "({} * 1)")
_SOFTMAXES = (*["({}).softmax(-1)", "F.softmax({}, dim=-1)"] * 3, "torch.softmax({}, 0)", "self.softmax({})")
_PRODUCTS = (
    *["({} @ self.dense.weight)", "({}).matmul(self.plain.weight.T)"] * 2,
    "torch.matmul({}, torch.cat([{other}] * 2, -2))",
)
_SDPA = ("F.scaled_dot_product_attention({}, {other}, x, dropout_p=self.drop.p)",)
_ATTENTION = (*[(_SCORES, *[_FOLDED] * count, _SOFTMAXES, _DROPOUTS, _PRODUCTS) for count in range(4)], (_SDPA,))
_OPERANDS = (
    *["{a}"] * 12,
    "self.table",
    "self.kept",
    "SHARED",
    "({a} * self.gain)",
    "(-{a})[:, :]",
    "self.table[0]",
    "self.tables[0]",
    "self.noise",
    "torch.rand_like({a})",
    "self.hooked({a})",
    "self.block({a})",
    "self.spoil({a})",
    "({a} := {b} * 2)",
    "({a} if self.no else {b})",
    "(lambda: {a})()",
    "sum([{a} * each for each in (1, 2)])",
    "[{a}, {b}][2]",
)
_STATEMENTS = (
    "{a} = {operand}",
    "{a} = {b}",
    "{a} += {operand}",
    "{a} = {a} * 0.5",
    "{a}, {b} = {b}, {a}",
    "{a} = {b} = {operand}",
    "self.spoil({a})",
    "self.watch({a})",
    "with torch.no_grad(): {a} = {a} + {b}",
    "with torch.autocast({a}.device.type, enabled=False): {a} = {a} * 1",
    "{a} = {a} + self.table[self.flags.sum(0)[:4] * self.reach]",
    "vars(self)['kept'] = {a}",
    "SHARED = {a}",
    "self.gain *= -1",
    "self.drop.p = 0.5",
    "torch.rand_like({a})",
    "self.events.append({a}.shape)",
    "del {a}; {a} = self.table * 1",
    "if self.no: return {a}",
    "if self.yes: return {a}",
    "if self.yes: raise IndexError",
)
_JUMPS = ("if self.yes: break", "if self.no: break", "if self.yes: continue", "if self.no: continue")
# The first block is one that may continue a chain.
_LOOPS = (
    "for _ in range(2):\n{}",
    "for {a} in ({b} * 1, {a} * 1):\n{}\nelse:\n{}",
    "turns{depth} = 2\nwhile turns{depth}:\n    turns{depth} -= 1\n{}",
    "turns{depth} = [0, 0]\nwhile turns{depth} and {a} is not turns{depth}.pop():\n{}\nelse:\n{}",
)
_COMPOUNDS = (
    "if self.yes:\n{}",
    "if self.no:\n{}",
    "if self.yes:\n{}\nelse:\n{}",
    "if self.no:\n    pass\nelse:\n{}",
    "if self.no:\n{1}\nelif self.noise is not None:\n{0}",
    "try:\n{}\nexcept IndexError:\n{}",
    "try:\n{}\nfinally:\n{}",
    "try:\n{1}\nexcept IndexError:\n    pass\nelse:\n{0}",
    "with contextlib.suppress(IndexError):\n{}",
    "with contextlib.nullcontext({b}) as {a}:\n{}",
    "match self.yes, {b}:\n  case False, _:\n{1}\n  case True, {a}:\n{0}",
)
_CLOSURES = (
    "def later():\n    return {a}",
    "def later():\n    nonlocal {a}\n    {a} = {a} * 2\n    return {a}",
)


class _Writer:
    def __init__(self, random, calls, patterns=_PATTERNS):
        """`calls` are templates that reach the other methods."""
        self._random, self._calls, self._patterns = random, calls, patterns

    def _one_of(self, choices):
        return self._random.choice(choices)

    def _now_and_then(self, one_in):
        return self._random.randrange(one_in) == 0

    def _filled(self, template, *blocks, **fields):
        return template.format(*blocks, a=self._one_of(_VARIABLES), b=self._one_of(_VARIABLES), **fields)

    def _operand(self):
        return self._filled(self._one_of(_OPERANDS))

    def _steps(self):
        steps = (
            [_LINEARS] * self._now_and_then(2) + [*self._one_of(self._patterns)] + [_LINEARS] * self._now_and_then(5)
        )
        return [self._one_of(self._calls if self._calls and self._now_and_then(6) else each) for each in steps]

    def _chain(self, value, steps, depth, in_loop):
        """Each step takes the last one's result directly or through a variable, and other code may come between."""
        lines = []
        for at, step in enumerate(steps):
            if step in _SUMS and value in _VARIABLES and self._now_and_then(4):
                lines.append(f"{value} += {self._operand()}")
            else:
                value = step.format(value, other=self._operand() if "other" in step else None)
            if at == len(steps) - 1 or steps[at + 1] in _PRE_NORMS or self._now_and_then(2):
                lines.append(f"{(variable := self._one_of(_VARIABLES))} = {value}")
                value = variable
                if self._patterns is _ATTENTION and at < len(steps) - 2 and self._now_and_then(4):
                    flag, folded = self._one_of(["yes", "no"]), self._one_of(_FOLDED[:3]).format(value)
                    lines.append(f"if self.{flag}:\n    {value} = {folded}")
                if self._now_and_then(8):
                    lines.append(self._statement(depth, in_loop))
                if depth < 3 and steps[at + 1 :] and self._now_and_then(8):
                    rest = lambda in_loop: self._chain(value, steps[at + 1 :], depth + 1, in_loop)  # noqa: B023, E731
                    return "\n".join([*lines, self._compound(rest, depth, in_loop)])
        return "\n".join(lines)

    def _compound(self, first_block, depth, in_loop):
        template = self._one_of(_LOOPS + _COMPOUNDS)
        blocks = [first_block(in_loop or template in _LOOPS)]
        if template.count("{}") > 1 or "{1}" in template:
            blocks.append(self._block(depth + 1, in_loop))
        return self._filled(template, *[textwrap.indent(each, "    ") for each in blocks], depth=depth)

    def _statement(self, depth, in_loop):
        return self._filled(self._one_of(_STATEMENTS + _JUMPS * 2 * in_loop), operand=self._operand())

    def _block(self, depth, in_loop):
        lines = []
        for _ in range(self._random.randint(1, 3 if depth == 0 else 2)):
            kind = self._one_of(["chain", "chain", "statement", "compound" if depth < 2 else "chain"])
            if kind == "chain":
                lines.append(self._chain(self._operand(), self._steps(), depth, in_loop))
            elif kind == "statement":
                lines.append(self._statement(depth, in_loop))
            else:
                lines.append(self._compound(lambda in_loop: self._block(depth + 1, in_loop), depth, in_loop))
        return "\n".join(lines)

    def method(self, *, is_helper):
        has_closure = self._now_and_then(6)
        lines = ["global SHARED", "h, y = x.cos(), r.sin()", *[self._filled(self._one_of(_CLOSURES))] * has_closure]
        if not is_helper or self._now_and_then(3):
            lines.append(self._block(0, False))
        result = self._one_of(_VARIABLES)
        if is_helper:
            for step in [_LINEARS] * self._now_and_then(2) + [_DROPOUTS]:
                result = self._one_of(step).format(result)
        elif self._now_and_then(2):
            result += f" * 0.5 + {self._one_of(_VARIABLES)}"
        if self._now_and_then(3):
            lines.append(f"{(variable := self._one_of(_VARIABLES))} = {result}")
            result = variable
        lines.append(f"return {result}" + " * later()" * has_closure)
        return textwrap.indent("\n".join(lines), " " * 8)


@st.composite
def programs(draw, kind):
    """The text of a Python module with a class `Model`, which takes two tensors of a shape that ends in (4, 8)."""
    random = draw(st.randoms(use_true_random=True))  # Drawing each choice gives many programs that are nearly alike.
    calls = ("self.helper({})", "self.helper({}, r={other})", "self.helper(*[{}])", "super().forward({}, {other})")
    helper, parent = (_Writer(random, calls=()).method(is_helper=True) for _ in range(2))
    patterns = {"rows": _PATTERNS, "attention": _ATTENTION, "blocks": _BLOCKS}[kind]
    forward = _Writer(random, calls if kind == "rows" else (), patterns)
    return PRELUDE.format(forward=forward.method(is_helper=False), helper=helper, parent=parent)
