"""What the examples need on a real runner, which the stand-ins of tests/long/test_images.py cannot show."""

import re

import yaml

from tests.support import ROOT


def test_job_gets_the_gpu_on_k3s_and_no_variables_of_services():
    pod = yaml.safe_load((ROOT / "examples" / "job.yaml").read_text())["spec"]["template"]["spec"]

    assert (pod.get("enableServiceLinks"), pod.get("runtimeClassName")) == (False, "nvidia")


def test_action_keeps_each_cache_of_compiled_kernels():
    kept = re.findall(r"--volume tqconf-[\w-]+:(\S+)", (ROOT / "action.yml").read_text())

    assert sorted(kept) == ["/root/.cache", "/root/.nv", "/root/.triton"]
