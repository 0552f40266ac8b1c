"""Seeded launch scripts. They mix what people write with the corners of bash in which a reader can go wrong."""

import random

NAMES = ["A", "B", "SEQS", "OPTS", "VLLM_X", "VLLM_Y", "GGML_Z"]
CALLERS = {"B": "7", "VLLM_Y": "outer", "VLLM_OUTER": "1", "EMPTY": ""}
VALUES = ["1", "16", "0", "fp8", "a-b", "x.y", '"two words"', "'it is'", '""', "'{\"k\": 1}'", "a\\ b", "$'a\\tb'"]
ODD_VALUES = ["~", "~/m", "/a:~/b", "'*'", "{1,2}", "$(echo 3)", "`echo 4`", "$RANDOM", "${#A}", "${A%1}", "$?", "$#"]
IMAGE = "vllm/vllm-openai:v1"


class Script:
    """`files` has the script as start.sh, and what it reads. `hidden` has files that only bash will find."""

    def __init__(self, seed, oddness=0.03):
        self.random = random.Random(seed)
        self.oddness = oddness
        self.files, self.hidden, self.functions = {}, {}, []
        self.in_function = False
        lines = [self.pick("#!/bin/bash", "#!/usr/bin/env bash", "# serve it")]
        lines += [self.pick("", "", "set -e", "set -euo pipefail", "set -x"), "ARGS=(--first 1)"]
        lines += [f"{name}={self.pick('1', '2', '${' + name + ':-3}')}" for name in NAMES if not self.is_odd()]
        lines += [self.statement(2) for _ in range(self.random.randint(2, 9))]
        lines += [self.start(), self.pick("", "wait", "A=9", "echo done")]
        self.files["start.sh"] = "\n".join(lines) + "\n"

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def is_odd(self):
        return self.random.random() < self.oddness

    def name(self):
        return self.pick(*NAMES)

    def reference(self):
        name, default = self.pick(*NAMES, "EMPTY", "UNSET"), self.pick("2", "d", "$B", "${UNSET:-5}", '"q r"')
        plain = self.name()
        return self.pick(
            f"${plain}",
            f"${{{plain}}}",
            f"${{{name}:-{default}}}",
            f"${{{name}-{default}}}",
            f"${{{name}:={default}}}",
            f"${{{name}:+{default}}}",
            f"${{{name}+{default}}}",
            "${1:-6}",
        )

    def value(self):
        if self.is_odd():
            return self.pick(*ODD_VALUES, f"$(({self.name()} * 2))", "$((A++))", "${ARGS[1]}", "$ARGS")
        return self.pick(
            lambda: self.pick(*VALUES),
            lambda: self.pick(*VALUES),
            self.reference,
            lambda: f'"{self.reference()}"',
            lambda: f'"v{self.reference()}-{self.reference()}"',
            "$((2 * (3 + 1)))",
        )

    def condition(self):
        name, value = self.name(), self.pick("1", "2", "7", "fp8")
        if self.is_odd():
            return self.pick("[ -f start.sh ]", "ls gone", "grep -q a start.sh", f"[[ ${name} =~ 1 ]]", "[ $A = 1 ]")
        return self.pick(
            f'[ "${name}" = {value} ]',
            f'[ "${{{name}:-}}" != "{value}" ]',
            f'[ -n "${{{name}:-}}" ]',
            f'test -z "{self.reference()}"',
            f"[[ ${name} == {value}* ]]",
            f"[[ ${name} != {value} && -n $B ]]",
            f'! [ "${name}" = {value} ]',
            f'[ "${name}" = 1 ] || [ "$B" = 7 ]',
            "(( 2 > 1 ))",
            "true",
            "false",
        )

    def simple(self):
        name, other, value = self.name(), self.name(), self.value()
        if self.is_odd():
            return self.pick(
                f"readonly {name}",
                f"declare -r {name}={value}",
                f"declare -i {name}=1+1",
                f"declare -g {name}={value}",
                f"declare -a {name}",
                f"{name}=({value} 2)",
                f"read -r {name} <<< 5",
                f"printf -v {name} %s 5",
                f"let {name}=4",
                f"(( {name} += 1 ))",
                f"{name}={value} export {other}",
                f"{name}={value} eval '{other}=${name}'",
                f"builtin export {name}=8",
                f"unset -f {name}",
                f"cat > /dev/null <<< ${{{name}:=h}}",
                "IFS=,",
                "exit 0",
                "return 1",
                "shift 2",
                "mkdir -p logs; cd logs",
            )
        return self.pick(
            *[f"{name}={value}"] * 3,
            *[f"export {name}={value}"] * 2,
            f"{name}={value} {other}=${name}",
            f"export {name}={value} {other}=${name}",
            f"{name}+={value}",
            f"export {name}",
            f"export -n {name}",
            f"declare {self.pick('', '-x ', '+x ')}{name}={value}",
            f"local {name}{self.pick('', '=' + value, '=' + value)}" if self.in_function else "unset VLLM_OUTER",
            f"unset {name}; {name}={value}",
            f"unset {self.pick('VLLM_X', 'VLLM_Y', 'UNSET')}",
            f': "{self.reference()}"',
            f"{name}={value} true",
            f"ARGS+=(--{name.lower()} {value})",
            f'ARGS=("${{ARGS[@]}}" --more "{self.reference()}")',
            f"set -- {value} b",
            "set -- a b c; shift",
            self.pick("set -a", "set +a", "set -o allexport"),
            f"eval '{name}=$B'",
            f'eval "export {name}=5"',
            f'echo "{name}=0 $B" > /dev/null',
            f"true # {name}=0",
            self.call,
        )

    def call(self):
        if not self.functions:
            return "mkdir -p logs"
        return f"{self.pick('', '', self.name() + '=4 ')}{self.pick(*self.functions)} {self.value()}"

    def block(self, depth):
        return "\n".join(self.statement(depth - 1) for _ in range(self.random.randint(1, 3)))

    def function(self, depth):
        before, self.in_function = self.in_function, True
        outer = list(self.functions)
        body = self.block(depth) + self.pick("", f"\n{self.condition()} && return 0\n{self.simple()}")
        self.in_function, self.functions = before, outer
        self.functions.append(name := f"f{self.random.randrange(10**6)}")
        return f"{self.pick(name + '()', 'function ' + name)} {{\n{body}\n}}\n{self.call()}"

    def sourced(self, depth):
        body = self.block(depth) + "\n"
        name = f"env{len(self.files) + len(self.hidden)}.sh"
        (self.hidden if self.is_odd() else self.files)[name] = body
        path = self.pick(f"./{name}", f'"$(dirname "$0")/{name}"', f"$PWD/{name}")
        return f"{self.pick('source', '.')} {path}{self.pick('', '', ' p q')}"

    def statement(self, depth):
        if depth <= 0 or self.random.random() < 0.55:
            return self.simple()
        if self.is_odd():
            return self.pick(
                lambda: f"for i in 1 2; do\n{self.block(depth)}\ndone",
                lambda: f"while {self.condition()}; do\n{self.block(depth)}\nbreak\ndone",
                lambda: f"ls {self.pick('gone', '.')} && {self.simple()}",
            )
        return self.pick(
            lambda: f"if {self.condition()}; then\n{self.block(depth)}\nfi",
            lambda: (
                f"if {self.condition()}; then :\nelif {self.condition()}; then\n{self.block(depth)}\n"
                f"else\n{self.block(depth)}\nfi"
            ),
            lambda: f"{self.condition()} {self.pick('&&', '||')} {{\n{self.block(depth)}\n}}",
            lambda: f"{self.condition()} && {self.name()}=5 || {self.name()}=6",
            lambda: f'case "${self.name()}" in\n1|fp*) {self.simple()}\n;;\n*) {self.simple()}\n;;\nesac',
            lambda: f"(\n{self.block(depth)}\n)",
            lambda: f"{{\n{self.block(depth)}\n}}{self.pick('', ' > out.log', ' | cat', ' &')}",
            lambda: f"cat > /dev/null <<'EOF'\n{self.name()}=0\nvllm serve other\nEOF",
            lambda: self.function(depth),
            lambda: self.sourced(depth),
        )

    def flags(self):
        words = [
            self.pick(
                f'--f{number} "{self.reference()}"',
                f"--f{number} v{self.reference()}",
                f"--f{number}={self.pick(*VALUES)}",
                f'--f{number} "{{\\"n\\": $B}}"',
                f"${{{self.name()}:+--f{number}}}",
                '"${ARGS[@]}"',
                '--rest x "$@"',
                f"--f{number} {self.value()}",
            )
            for number in range(self.random.randint(1, 5))
        ]
        gaps = [" ", " \\\n  ", " `# why` \\\n  "]
        odd_gaps = ["\n  ", " \\ \n  ", " \\\n  # --off \\\n  ", " \\ # why\n  ", " \\\n\n  ", " # why \\\n  "]
        return "".join(self.pick(*(odd_gaps if self.is_odd() else gaps)) + word for word in words)

    def docker(self):
        self.files["docker.env"] = '# all of it\nVLLM_X="quoted $B"\n  GGML_Z=a #b\nVLLM_Y\nVLLM_OUTER\nUNSET\n'
        options = [
            self.pick(
                f"-e {self.name()}",
                f"--env {self.name()}={self.pick(*VALUES)}",
                f'-e "{self.name()}={self.reference()}"',
                f"--env={self.name()}=1",
                "--env-file docker.env",
                "-e VLLM_OUTER",
                "--rm -itd --gpus all -p 8000:8000",
                '-v "$HOME/.cache:/root/.cache"',
            )
            for _ in range(self.random.randint(0, 4))
        ]
        return " ".join(["docker run", *options, IMAGE, "m"])

    def start(self):
        server = self.pick("vllm serve m", "vllm serve m", "llama-server -m m.gguf", self.docker)
        name = self.name()
        prefix = self.pick("", "", f"{name}={self.value()} ", f"{name}=1 {self.name()}=${name} ")
        wrapper = self.pick(*[""] * 4, "exec ", "nohup ", f"env -u {name} ", f"env {name}=e ", 'env -i PATH="$PATH" ')
        wrapper += self.pick(*[""] * 4, "nice -n 1 ", "timeout 60 env -u VLLM_OUTER ")
        command = f"{prefix}{wrapper}{server}{self.flags()}"
        inner = '--in "v${VLLM_X:-}" "${B-u}" "$@"'
        return self.pick(
            *[command] * 4,
            f"{command} > server.log 2>&1 &",
            f"{command} 2>&1 | tee server.log",
            f'main() {{\nlocal {self.name()}=$1\n{command}\n}}\nmain {self.value()} "$@" z',
            f"if {self.condition()}; then\n{command}\nelse\n{server} --other\nfi",
            f"mkdir -p logs && {command}",
            f"{prefix}bash -c 'unset {name}; {self.name()}=i; exec vllm serve m {inner}' inner{self.flags()}",
            f'CMD=({server}{self.flags()}\n)\n{prefix}"${{CMD[@]}}"',
        )
