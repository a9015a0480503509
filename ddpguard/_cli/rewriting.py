"""Works out the lines that `ddpguard patch` adds to a script.

A patch only adds whole lines, each ending in a mark, so taking them out restores the bytes.
"""

from __future__ import annotations

import codecs
import keyword
from dataclasses import dataclass, field
from typing import Any, Iterator

import libcst as cst
from libcst import matchers, metadata

MARK = "# added by ddpguard patch"
_OPTIONS = ("--local_rank", "--local-rank")
_WHOLE_NUMBER = matchers.Integer() | matchers.UnaryOperation(matchers.Minus(), matchers.Integer())


class Unparsable(Exception):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")


class _Unknown(Exception):
    """Says why no lines are sure to keep what an argument means."""


@dataclass
class Rewrite:
    source: bytes
    notes: list[str] = field(default_factory=list)


class _Script:
    def __init__(self, source: bytes) -> None:
        self.bom = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
        self.lines = source[len(self.bom) :].splitlines(keepends=True)
        wrapper = metadata.MetadataWrapper(_parse(source))
        self.module = wrapper.module
        self.encoding = self.module.encoding.replace("-sig", "")
        self.positions = wrapper.resolve(metadata.PositionProvider)
        self.parents = wrapper.resolve(metadata.ParentNodeProvider)
        self.scopes = wrapper.resolve(metadata.ScopeProvider)

    def find(self, pattern: matchers.BaseMatcherNode) -> list[Any]:
        return list(matchers.findall(self.module, pattern))

    def meanings(self, node: cst.CSTNode, name: str | cst.CSTNode) -> set[str]:
        """Return what a name or attribute stands for at `node`, through any import and alias."""
        scope = self.scopes.get(node)
        return {found.name for found in scope.get_qualified_names_for(name)} if scope else set()

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def with_lines(self, additions: dict[int, list[str]]) -> bytes:
        """Return the source with `additions`, keyed by the line that they follow; 0 is the top."""
        lines, usual = list(self.lines), self.module.default_newline.encode()
        for after, texts in sorted(additions.items(), reverse=True):
            added = [f"{text}  {MARK}".encode(self.encoding) for text in texts]
            neighbour = lines[max(after - 1, 0)] if lines else usual
            newline = neighbour[len(neighbour.rstrip(b"\r\n")) :]
            if after and not newline:  # the file's last line has no line end, and keeps having none
                lines[after:after] = [usual + text for text in added]
            else:
                lines[after:after] = [text + (newline or usual) for text in added]
        return self.bom + b"".join(lines)


def _parse(source: bytes) -> cst.Module:
    try:
        return cst.parse_module(source)
    except (cst.ParserSyntaxError, SyntaxError, ValueError, LookupError) as error:
        line, reason = getattr(error, "raw_line", 1), getattr(error, "message", str(error))
    try:
        compile(source, "<script>", "exec", dont_inherit=True)  # its line is the more exact
    except SyntaxError as error:
        line, reason = error.lineno or line, error.msg
    except ValueError as error:
        reason = str(error)
    raise Unparsable(line, reason.splitlines()[0])


def _header_line(script: _Script) -> int:
    """Return the line that the guard's import follows: the docstring or `__future__` imports."""
    after = 0
    for index, statement in enumerate(script.module.body):
        small = statement.body if isinstance(statement, cst.SimpleStatementLine) else []
        is_docstring = index == 0 and script.module.get_docstring() is not None
        future = matchers.ImportFrom(module=matchers.Name("__future__"))
        if not is_docstring and not any(matchers.matches(part, future) for part in small):
            first = [*getattr(statement, "decorators", ()), statement][0]
            return after or script.positions[first].start.line - 1
        after = script.positions[statement].end.line
    return after or len(script.lines)


def _is_guarded(script: _Script) -> bool:
    names = (
        name for call in script.find(matchers.Call()) for name in script.meanings(call, call.func)
    )
    return any(name.startswith("ddpguard.") and name.endswith(".install") for name in names)


def _environment_at(script: _Script, call: cst.Call) -> tuple[str, bool]:
    """Return an expression for `os.environ`, and whether it needs `import os` at the top."""
    scope, line = script.scopes[call], script.positions[call].start.line
    assert scope is not None
    for assignment in scope.globals.assignments:
        node: Any = getattr(assignment, "node", None)
        is_early = node in script.positions and script.positions[node].start.line < line
        is_plain = is_early and script.parents.get(script.parents[node]) is script.module
        if is_plain and all(found.scope is scope.globals for found in scope[assignment.name]):
            meanings = script.meanings(call, assignment.name)
            if meanings == {"os"}:
                return f"{assignment.name}.environ", False
            if meanings == {"os.environ"}:
                return assignment.name, False
    is_free = all(
        isinstance(getattr(found, "node", None), cst.Import) and found.scope is scope.globals
        for found in scope["os"]
    )
    return ("os.environ", True) if is_free else ('__import__("os").environ', False)


def _options(call: cst.Call) -> list[str]:
    words = (arg.value for arg in call.args if arg.keyword is None)
    return [str(word.evaluated_value) for word in words if isinstance(word, cst.SimpleString)]


def _local_rank_calls(script: _Script) -> list[cst.Call]:
    calls = script.find(matchers.Call(func=matchers.Attribute(attr=matchers.Name("add_argument"))))
    return [call for call in calls if set(_options(call)) & set(_OPTIONS)]


def _keywords(call: cst.Call) -> dict[str, cst.BaseExpression]:
    """Return a call's keyword arguments, without those that are None, as argparse sees them."""
    given = (arg for arg in call.args if not matchers.matches(arg.value, matchers.Name("None")))
    return {arg.keyword.value: arg.value for arg in given if arg.keyword}


def _dest(call: cst.Call) -> str:
    """Return the attribute that argparse fills, or "" if the call does not show it."""
    named = _keywords(call).get("dest")
    if named is not None:
        return str(named.evaluated_value) if isinstance(named, cst.SimpleString) else ""
    first = next(option for option in _options(call) if option.startswith("--"))
    return first.lstrip("-").replace("-", "_")


def _reads_variable(script: _Script, call: cst.Call) -> bool:
    """Return whether the script already gives the argument the value of LOCAL_RANK."""
    dest = _dest(call)
    assignments = [
        (script.code(node.targets[0].target), node) for node in script.find(matchers.Assign())
    ]
    parsed = {f"{name}.{dest}" for name, node in assignments if "parse_" in script.code(node.value)}
    assigned = [node for name, node in assignments if name in parsed]
    defaulted = matchers.Arg(keyword=matchers.Name(dest))
    twins = [other for other in _local_rank_calls(script) if _dest(other) == dest]
    nodes = [*assigned, *script.find(defaulted), *twins]
    return any("LOCAL_RANK" in script.code(node) for node in nodes)


def _parser_of(script: _Script, call: cst.Call) -> str:
    """Return the parser's name, or raise _Unknown if no line can follow the call."""
    assert isinstance(call.func, cst.Attribute)
    statement, parser = script.parents[call], script.code(call.func.value)
    line = script.parents[statement]
    is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
    is_named = all(part.isidentifier() for part in parser.split("."))
    if not (is_alone and is_named and isinstance(statement, (cst.Expr, cst.Assign))):
        raise _Unknown("no line can follow this call")
    return parser


def _check_default_applies(script: _Script, call: cst.Call, dest: str) -> None:
    written = (isinstance(arg.value, cst.SimpleString) or arg.keyword for arg in call.args)
    if not all(written) or not dest.isidentifier() or keyword.iskeyword(dest):
        raise _Unknown("its options or its dest are not plain names")
    given = {name: script.code(value) for name, value in _keywords(call).items()}
    if given.get("required", "False") != "False":
        raise _Unknown("it is required")
    if "nargs" in given or given.get("action", "store").strip("'\"") != "store":
        raise _Unknown("it does not simply store one value")
    setter = matchers.Call(func=matchers.Attribute(attr=matchers.Name("set_defaults")))
    is_shared = script.find(matchers.Arg(keyword=matchers.Name("argument_default")))
    if any(dest in _keywords(other) for other in script.find(setter)):
        raise _Unknown("its default is set elsewhere")
    if "SUPPRESS" in given.get("default", "SUPPRESS" if is_shared else ""):
        raise _Unknown("it may have no default")


def _local_rank_lines(
    script: _Script, call: cst.Call, environ: str, spelt: set[str]
) -> Iterator[str]:
    """Yield lines that make LOCAL_RANK the argument's default, or raise _Unknown if none can."""
    parser, dest, keywords = _parser_of(script, call), _dest(call), _keywords(call)
    _check_default_applies(script, call, dest)
    default = keywords.get("default", cst.Name("None"))
    is_number = matchers.matches(default, _WHOLE_NUMBER)
    is_text = isinstance(default, cst.SimpleString)
    if "type" not in keywords and not (is_number or is_text):
        raise _Unknown("neither a `type` nor its default shows whether it is a number")
    fallback = script.code(default)
    # An expression must not run a second time.
    if not (is_number or is_text or isinstance(default, cst.Name)) or "\n" in fallback:
        fallback = f'{parser}.get_default("{dest}")'
    kind = f", type={script.code(keywords['type'])}" if "type" in keywords else ""
    if len(kind.splitlines()) > 1:
        raise _Unknown("its `type` takes several lines")
    for option in sorted(set(_OPTIONS) - spelt):
        yield f'{parser}.add_argument("{option}", dest="{dest}"{kind})'
    value = f'{environ}.get("LOCAL_RANK", {fallback})'
    # argparse passes a default that is a string through `type`, if there is one.
    value = f"int({value})" if is_number and "type" not in keywords else value
    yield f"{parser}.set_defaults({dest}={value})"


def patched(source: bytes, fix_local_rank: bool) -> Rewrite:
    script, notes = _Script(source), []
    header = [] if _is_guarded(script) else ["import ddpguard", "ddpguard.install()"]
    additions: dict[int, list[str]] = {}
    calls = _local_rank_calls(script) if fix_local_rank else []
    spelt = {option for call in calls for option in _options(call)}
    for call in (call for call in calls if not _reads_variable(script, call)):
        start = script.positions[call].start.line
        environ, needs_import = _environment_at(script, call)
        try:
            texts = list(_local_rank_lines(script, call, environ, spelt))
        except _Unknown as reason:
            notes.append(
                f"line {start}: --local_rank ignores LOCAL_RANK, which torchrun sets; "
                f"mend it by hand, since {reason}"
            )
            continue
        if needs_import and "import os" not in header:
            header.insert(0, "import os")
        place = script.positions[script.parents[script.parents[call]]]
        first = script.lines[place.start.line - 1].decode(script.encoding)
        indent = first[: len(first) - len(first.lstrip())]
        additions[place.end.line] = [indent + text for text in texts]
        notes.append(f"line {start}: --local_rank now defaults to LOCAL_RANK, which torchrun sets")
    top = _header_line(script)
    additions[top] = header + additions.get(top, [])
    result = script.with_lines(additions)
    _parse(result)
    return Rewrite(result, notes)


def reverted(source: bytes) -> Rewrite:
    script = _Script(source)
    marks = script.find(matchers.TrailingWhitespace(comment=matchers.Comment(MARK)))
    numbers = {script.positions[mark.comment].start.line for mark in marks}
    kept = b"".join(line for number, line in enumerate(script.lines, 1) if number not in numbers)
    if len(script.lines) in numbers and not script.lines[-1].endswith((b"\n", b"\r")):
        kept = kept[: -2 if kept.endswith(b"\r\n") else -1]
    _parse(script.bom + kept)
    return Rewrite(script.bom + kept)
