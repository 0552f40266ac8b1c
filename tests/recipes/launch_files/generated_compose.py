"""Seeded compose projects: a file, its `.env`, its `env_file`s, and whatever else compose may merge in."""

import json
import random

NAMES = ["A", "B", "SEQS", "VLLM_X", "VLLM_Y"]
CALLERS = {"B": "7", "VLLM_Y": "outer", "VLLM_OUTER": "1", "EMPTY": ""}
SERVICE = "llm"


class Project:
    """`files` has the compose file as compose.yml. `hidden` has files that only compose will find."""

    def __init__(self, seed, oddness=0.02):
        self.random = random.Random(seed)
        self.oddness = oddness
        self.files, self.hidden = {}, {}
        self.folder = self.pick("stack", "My.Stack", "_llm 2")
        if self.random.random() < 0.8:
            self.files[".env"] = self.env_file() + self.pick("", "", "COMPOSE_PROJECT_NAME=named\n", self.control_line)
        if self.is_odd():
            self.files[self.pick("compose.override.yml", "docker-compose.override.yaml")] = self.override()
        self.files["compose.yml"] = self.compose_file()

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def some(self, make, most):
        return [make() for _ in range(self.random.randint(1, most))]

    def is_odd(self):
        return self.random.random() < self.oddness

    def reference(self):
        name = self.pick(*NAMES, "EMPTY", "UNSET")
        if self.is_odd():
            return self.pick(f"${name}", f"${{{name}:?needed}}", "${A/x}", "${1}", "${A", "${A:-{}}", "${A:-$${B}}")
        default = self.pick("2", "d", "${B}", "${UNSET:-5}", "x$B", "${EMPTY-e}f")
        return self.pick(
            "$B",
            "${VLLM_Y}",
            "${COMPOSE_PROJECT_NAME:-p}",
            *(f"${{{name}{operation}{default}}}" for operation in (":-", ":-", "-", ":+", "+")),
        )

    def env_line(self):
        name, reference = self.pick(*NAMES), self.reference()
        if self.is_odd():
            return self.pick(f"{name} 1", f'{name}="a', f'{name}="a" b', "; note", f'{name}="\\a"', "set -a", "[all]")
        value = self.pick(
            "16",
            "fp8 # note",
            "a#b",
            "a b  ",
            "",
            "a=b:c",
            "a\\nb",
            "a$$b",
            reference,
            f"x{reference}",
            f'"{reference} # in"  # out',
            f"'{reference}'",
            '"a\\tb \\"c\\" \\$B \\\\ \\q"',
            "'it\\'s \\n'",
            '"two\nlines"',
        )
        sign = self.pick("=", "=", "=", " = ", ": ", ":")
        return self.pick(
            *[f"{name}{sign}{value}"] * 6, f"export {name}={value}", f"  {name}={value}", name, "# A=0", ""
        )

    def env_file(self):
        return "\n".join(self.some(self.env_line, 6)) + "\n"

    def override(self):
        return f"services:\n  {SERVICE}:\n    command: merged --x 1\n    environment: [VLLM_X=merged]\n"

    def control_line(self):
        if self.random.random() < 0.6:
            return self.pick("COMPOSE_FILE=compose.yml\n", "COMPOSE_PROFILES=other\n")
        self.files["more.yml"] = self.override()
        return self.pick(
            "COMPOSE_FILE=compose.yml:more.yml\n", "COMPOSE_FILE=more.yml,compose.yml\nCOMPOSE_PATH_SEPARATOR=,\n"
        )

    def words(self):
        def flag():
            name, reference = f"--f{self.random.randint(0, 99)}", self.reference()
            return self.pick([name], [name, f"v{reference}"], [f"{name}=v{reference}"], [name, "8"], [name, '{"k": 1}'])

        return ["m", *(word for words in self.some(flag, 5) for word in words)]

    def command(self):
        words = self.words()
        quoted = [f"'{word}'" if "{" in word.replace("${", "") else self.pick(word, f'"{word}"') for word in words]
        if self.is_odd():
            quoted.append(self.pick("a;b", "a|b", "\\\n      --y", "(a)", '"a\\d"', "a\\n", "# no", "> log", "a\\ b"))
        items = [word if self.is_odd() and "{" not in word else json.dumps(word) for word in words]
        return self.pick(
            f"command: {json.dumps(' '.join(quoted))}",
            f"command: {self.pick('>', '>-', '|')}\n      " + "\n      ".join(quoted),
            f"command: [{', '.join(items)}]",
            "command:\n      - " + "\n      - ".join(items),
            f"entrypoint: {self.pick('vllm serve', '[vllm, serve]')}\n    command: [{', '.join(items)}]",
            """entrypoint: [bash, -c, 'export VLLM_X=$${A:-s}; exec vllm serve "$$@" --in "v$${VLLM_Y:-}" v$B', --]\n"""
            f"    command: [{', '.join(items)}]",
        )

    def environment(self):
        names = self.random.sample([*NAMES, "VLLM_OUTER", "UNSET"], self.random.randint(1, 4))
        if self.random.random() < 0.5:
            items = [self.pick(name, f"{name}=", f"{name}=a=b", f"{name}={self.reference()}") for name in names]
            return f"environment: {json.dumps(items)}"

        def value():
            if self.is_odd():
                return self.pick("0x10", "010", "1e3", "1_000", "2024-01-01", "!reset", "+1")
            return self.pick("", "~", "1", "0.90", "1.0", "True", "no", '"010"', "''", "a$$b", f'"{self.reference()}"')

        merged = self.pick("", "\n      <<: *variables")
        return f"environment:{merged}" + "".join(f"\n      {name}: {value()}" for name in names)

    def env_files(self):
        def one():
            name = f"e{len(self.files) + len(self.hidden)}.env"
            (self.hidden if self.random.random() < 0.1 else self.files)[name] = self.env_file()
            return self.pick(name, f"./{name}", f"{{path: {name}, required: false}}")

        return f"env_file: [{', '.join(self.some(one, 3))}]"

    def volumes(self):
        choices = [
            "cache:/root/.cache",
            "shared:/shared:ro",
            "renamed:/renamed",
            "./models:/models:ro",
            "../up/./x:/x",
            "~/hub:/hub",
            "'${UNSET:-/data}:/data'",
            "/scratch",
            "{type: bind, source: ./conf, target: /conf, read_only: true}",
            "{type: volume, source: cache, target: /again}",
            "{type: tmpfs, target: /fast}",
        ]
        odd = ["undeclared:/u"] if self.is_odd() else []
        return f"volumes: [{', '.join(self.random.sample(choices, 3) + odd)}]"

    def compose_file(self):
        optional = [
            self.environment,
            self.env_files,
            self.volumes,
            "user: '${UID:-1000}:1000'",
            self.pick("read_only: true", "read_only: false"),
            "deploy: {resources: {reservations: {devices: [{capabilities: [gpu], device_ids: ['1', '${GPU:-2}']}]}}}",
            self.pick("profiles: [gpu]", "restart: always", "ipc: host"),
        ]
        keys = [self.pick(key) for key in optional if self.random.random() < 0.7]
        if self.is_odd():
            keys.append(self.pick("enviroment: [VLLM_X=1]", "extends: other", "volumes_from: [web]"))
        keys += [self.pick("<<: *base", "<<: [*base, *more]", "<<: [*more, *base]"), self.pick(*[self.command] * 9, "")]
        self.random.shuffle(keys)
        return (
            self.pick("", "", "name: written\n", "name: ${UNSET:-fallback}\n")
            + "x-variables: &variables {VLLM_X: anchored, A: 3}\n"
            + "x-base: &base {image: 'vllm/vllm-openai:${TAG:-v1}', command: base --x 1, environment: *variables}\n"
            + "x-more: &more {command: more --x 2, user: more}\n"
            + "services:\n  web: {image: nginx, environment: [VLLM_X=web]}\n"
            + "  other: {<<: *base, profiles: [other]}\n"
            + f"  {SERVICE}:\n"
            + "".join(f"    {key}\n" for key in keys)
            + "volumes: {cache: , shared: {external: true}, renamed: {name: 'own-${B}'}}\n"
        )
