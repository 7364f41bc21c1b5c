"""The open explorer's wider commands: filters and pipes, `find`, patterns, tests, arithmetic and scripts."""

import posixpath
from collections.abc import Sequence

from nextstate.envs.terminal.open_shell import File, OpenShell

_SUMMARIES = {"wc -l": 5, "head -n 1": 2, "head -1": 1, "tail -n 1": 2, "tail -1": 1, "head -n 2": 1, "sort": 2}


def write_lines(shell: OpenShell) -> str:
    """A file of several lines in one command."""
    writer, random = shell.writer, shell.random
    if shell.chance(0.12):
        last = random.randint(3, 10)
        name = shell.store(shell.new_path(), File(tuple(map(str, range(1, last + 1))), writer.number))
        return f"seq {'1 ' * shell.chance(0.5)}{last} > {name}"
    style = random.choice([writer.word, writer.word, writer.cased, writer.number, writer.style(), writer.style()])
    lines = [style().translate(dict.fromkeys(map(ord, "'\"\\%$`!"))) for _ in range(random.choice([2, 3, 3, 3, 4]))]
    if shell.chance(0.25):
        lines.insert(random.randrange(len(lines) + 1), random.choice(lines))
    name = shell.store(shell.new_path(), File(tuple(lines), style))
    quote, text, document = random.choice("'\""), "\\n".join(lines), "\n".join(lines)
    forms = {f"printf {quote}{text}\\n{quote} > {name}": 62, f"echo -e {quote}{text}{quote} > {name}": 31}
    shell.checks = []
    return shell.weighted(forms | {f"cat > {name} << {random.choice(['EOF', repr('EOF')])}\n{document}\nEOF": 7})


def _substitution(shell: OpenShell, lines: Sequence[str]) -> str:
    quote = shell.weighted({"'": 9, '"': 1})
    return f"{quote}s/{shell.word_in(lines)}/{shell.writer.value()}/{'g' * shell.chance(0.3)}{quote}"


def _word_filters(shell: OpenShell, lines: Sequence[str]) -> dict[str, float]:
    """Filters that work within a line, with their weights."""
    random = shell.random
    separator = next((each for each in ",:= " if each in lines[0]), "")
    filters: dict[str, float] = {f"sed {_substitution(shell, lines)}": 12, "wc -w": 2, "wc -c": 1, "rev": 1}
    filters[f"cut -c{random.choice(['', ' '])}1-{random.randint(2, 5)}"] = 1
    if separator:
        field = random.randint(1, min(3, lines[0].count(separator) + 1))
        typed = separator if separator != " " and shell.chance(0.65) else f"'{separator}'"
        filters[f"cut -d{typed} -f{' ' * shell.chance(0.1)}{field}"] = 6 if separator == " " else 26
        option = "" if separator == " " else f"-F{typed} "
        filters[f"awk {option}'{{print ${field}}}'"] = 12
    return filters


def _line_filters(shell: OpenShell, lines: Sequence[str]) -> dict[str, float]:
    word, row = shell.word_in(lines), shell.random.randint(1, len(lines))
    pattern = shell.weighted({word: 7, f'"{word}"': 2, f"'{word}'": 1})
    filters: dict[str, float] = {"sort": 12, "sort -r": 4, "sort -u": 2, "uniq": 1.5, "tac": 2.5, "cat -n": 3, "nl": 1}
    filters |= {f"grep -{flag} {pattern}": weight for flag, weight in zip("cnvow", [6, 6, 5, 1, 0.5], strict=True)}
    filters |= {f"grep -i {shell.random.choice([word.lower(), word.lower(), word.upper()])}": 4}
    filters |= {f"grep '^{shell.pick(lines).strip()[:1].strip(chr(39))}'": 1, f"tail -n +{min(row + 1, 3)}": 1.5}
    filters |= {f"sed -n '{row}p'": 3, f"sed -n {row}p": 1.5, f"sed '{row}d'": 1.5, f"sed '/{word}/d'": 1.5, "wc": 0.7}
    if all(line.isdigit() for line in lines):
        filters |= {"sort -n": 40, "sort -rn": 8, "sort -nr": 6}
    return filters | _word_filters(shell, lines)


def filter_file(shell: OpenShell) -> str:
    path = shell.some_file(1 + shell.chance(0.85))
    name, lines = shell.spell(path), shell.files[path].lines
    chosen = shell.weighted(_line_filters(shell, lines))
    summary, word = shell.weighted(_SUMMARIES), shell.word_in(lines)
    forms = {f"{chosen} {name}": 66, f"cat {name} | {chosen}": 7, f"cat {name} | {summary}": 8, f"wc -l < {name}": 2.5}
    forms |= {f"cat {name} | grep {word}": 4, f"grep {word} {name} | wc -l": 2, f"{chosen} {name} | {summary}": 3}
    forms |= {f"sort {name} | uniq": 2, f"sort {name} | uniq -c": 2, f"sort {name} | {summary}": 3}
    return shell.weighted(forms | {f"cat {name} | tr a-z A-Z": 1, f"grep -r {word} .": 1.5, f"grep -l {word} *": 0.5})


def filter_text(shell: OpenShell) -> str:
    writer, separator = shell.writer, shell.random.choice("    ,,:")
    text = separator.join(writer.word() for _ in range(shell.random.choice([1, 2, 2, 3, 3])))
    filters = _word_filters(shell, [text]) | {"tr a-z A-Z": 6, "tr 'a-z' 'A-Z'": 4, "tr '[:lower:]' '[:upper:]'": 1}
    filters |= {f"tr '{separator}' '{shell.random.choice(['_', '-', ' ', chr(92) + 'n'])}'": 3, "wc -w": 6, "rev": 2}
    return f"echo {writer.quoted(text)} | {shell.weighted(filters | {f'grep {shell.word_in([text])}': 2})}"


def edit(shell: OpenShell) -> str:
    file = shell.files[path := shell.some_file(1)]
    name, draw = shell.spell(path), shell.random.random()
    if draw < 0.6:
        shell.checks = [f"cat {name}"]
        return f"sed -i {_substitution(shell, file.lines)} {name}"
    source = shell.weighted({"sort": 3, "cat": 2, "head -n 1": 1, f"cat {shell.spell(shell.some_file(1))}": 3})
    if draw < 0.88:
        return f"{source} {name} > {shell.store(shell.new_path(), file)}"
    link = shell.store(shell.new_path(), file)
    shell.checks.append(f"readlink {link}")
    return f"ln -s {name} {link}"


def search(shell: OpenShell) -> str:
    name = posixpath.basename(shell.some_file())
    pattern = "*" + posixpath.splitext(name)[1] if "." in name and shell.chance(0.85) else name[:3] + "*"
    if shell.chance(0.08):
        pattern = "*" + (shell.writer.extension() or ".txt")
    start = shell.spell(shell.some_folder()) if shell.folders and shell.chance(0.25) else "."
    forms = {f'find {start} -name "{pattern}"': 10, f"find {start} -name '{pattern}'": 6, f"find {start}": 2}
    forms |= {f"find {start} -name {name}": 3, f'find . -name "{name}"': 2, f"find {start} -type f": 9}
    forms |= {"find . -type d": 6 if shell.folders else 1, "find . -type f | wc -l": 2, "find . -type f | sort": 2}
    forms |= {f"ls {pattern}": 8, "ls | wc -l": 8, f"ls | {shell.weighted(_SUMMARIES)}": 4, "ls -1": 2, "ls -R": 1}
    return shell.weighted(forms | {f"ls | grep {shell.word_in([name])}": 5, f"echo {pattern}": 1})


def sift(shell: OpenShell) -> str:
    """A long `find`, as agents write them. Most match nothing, so they chiefly teach a model to echo a long line."""
    writer, random = shell.writer, shell.random
    quote, count = random.choice("'\""), random.randint(1, 99)
    tests = [f"-{name} {quote}*{writer.extension() or writer.word()}{quote}" for name in ("name", "iname")]
    tests += [f"-size +{count}{random.choice('kMG')}", f"-{random.choice('mac')}time +{count}", "-type l"]
    tests += [f"-path {quote}*/{writer.word()}/*{quote}", f"-perm {random.choice(['777', '666', '-4000'])}"]
    tests = random.sample(tests, random.randint(1, 2))
    options = random.choice(["", "-type f ", "-type f ", "-type d ", f"-maxdepth {random.randint(1, 3)} "])
    program = random.choice(["ls -l", "rm -f", "cat", "wc -l", "chmod 644", f"grep -l {writer.quoted(writer.word())}"])
    endings = {"": 4, " -print": 1, " -delete": 1, f" -exec {program} {{}} \\;": 3, f" -exec {program} {{}} +": 1}
    endings |= {f" | {shell.weighted(_SUMMARIES)}": 3, f" -print0 | xargs -0 -r {program}": 1}
    return f"find . {options}{' '.join(tests)}{shell.weighted(endings)}"


def remove_by_pattern(shell: OpenShell) -> str:
    extension = posixpath.splitext(shell.some_file())[1] or ".txt"
    shell.files = {path: file for path, file in shell.files.items() if not path.endswith(extension)}
    shell.checks = ["ls"]
    return shell.weighted({f"rm *{extension}": 3, f'find . -name "*{extension}" -delete': 1})


def examine(shell: OpenShell) -> str:
    """Tests, comparisons and exit statuses."""
    name, other = (shell.spell(shell.some_file() if shell.chance(0.75) else shell.new_path()) for _ in range(2))
    flag, yes, no = shell.random.choice("fffed"), shell.writer.quoted(shell.writer.word()), shell.writer.word()
    test = shell.random.choice([f"test -{flag} {name}", f"[ -{flag} {name} ]"])
    forms = {f"{test} && echo {yes}": 3, f"{test} && echo {yes} || echo {no}": 4, f"{test} || echo {yes}": 1.5}
    forms |= {f"diff {name} {other}": 3, f"paste {name} {other}": 0.7, f"wc -l {name} {other}": 0.7, "echo $?": 5}
    return shell.weighted(forms | {f"cat {name} 2>/dev/null": 1, f'echo "{no} $(cat {name})"': 1, f"file {name}": 0.3})


def script(shell: OpenShell) -> str:
    if shell.chance(0.35):
        text = f'echo "{shell.writer.word()}"' if shell.chance(0.4) else f"echo {shell.writer.word()}"
        name = shell.store(f"{shell.cwd}/{shell.writer.stem()}.sh", File((text,), shell.writer.word))
        shell.checks = [f"bash {name}", f"sh {name}", f"./{name}", f"chmod +x {name} && ./{name}"]
        return f"echo '{text}' > {name}"
    if shell.chance(0.3):
        return f"chmod {shell.random.choice(['+x', '644', '755', '600'])} {shell.spell(shell.some_file())}"
    scripts = [path for path, file in shell.files.items() if file.lines[:1] > ("",) and ".sh" in path]
    name = shell.spell(shell.pick(scripts))
    return shell.weighted({f"chmod +x {name}": 2, f"./{name}": 3, f"bash {name}": 1})


def compute(shell: OpenShell) -> str:
    """Commands that read no state."""
    writer, random = shell.writer, shell.random
    a, b, sign = random.randint(1, 12), random.randint(1, 9), random.choice("++-*")
    low, high, space = random.choice([1, 1, 1, 2, 3]), random.randint(3, 7), random.choice(["", " "])
    path = "/".join(["", *(writer.word() for _ in range(random.randint(1, 3))), writer.file_name()])
    items, letter = " ".join(writer.value() for _ in range(random.randint(2, 3))), random.choice("iixfn")
    program = random.choice(["ls", "cat", "bash", "grep", "sed", "python3", "sort", "git"])
    forms = {f"echo $(({a}{space}{sign}{space}{b}))": 6, f"expr {a} {random.choice('+-')} {b}": 1.5, f"seq {high}": 3}
    forms |= {f"seq {low} {high}": 3, f"seq {high} | {shell.weighted(_SUMMARIES)}": 2, f"echo {{{low}..{high}}}": 1}
    forms |= {f"basename {path}": 3, f"dirname {path}": 2.5, f"which {program}": 2, "hostname": 1, "uname": 1}
    forms |= {f"for {letter} in {items}; do echo ${letter}; done": 3, f'printf "%s\\n" {items}': 1, "id -u": 0.3}
    forms |= {f'printf "{items}\\n"': 1.5, f"echo -n {writer.word()}": 0.7, f'echo "{writer.cased()} $(pwd)"': 1}
    forms |= {f"{random.choice(['true', 'false'])}; echo $?": 1, f"echo {items} | xargs -n 1": 0.5, "clear": 0.3}
    return shell.weighted(forms | {f"{random.choice(['ls', 'cat', 'rm'])} --{writer.word()}{writer.word()}": 0.7})
