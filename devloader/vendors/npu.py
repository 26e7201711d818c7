"""Huawei Ascend, through torch_npu."""

from packaging.version import Version

from devloader.vendors.backend import Backend
from devloader.vendors.hardware import Signs


class Npu(Backend):
    name = "npu"
    title = "Ascend NPU"
    plugin = "torch_npu"
    distribution = "torch-npu"
    # 19e5 is all of Huawei, network cards and management chips included.
    signs = Signs(("davinci[0-9]*", "davinci_manager"), ("19e5:d[15]00:*", "19e5:d80[123]:*"), "npu-smi", ("info",))
    visibility = ("ASCEND_RT_VISIBLE_DEVICES",)
    toolkit_hint = "Install the Ascend driver and the CANN toolkit, and source the toolkit's set_env.sh"

    def torch_needed(self, plugin: Version) -> tuple[int, ...]:
        return plugin.release[:3]
