"""Temperatures, and whether the processor is being slowed down."""

from dataclasses import dataclass, field
from pathlib import Path

from inferd.machine.kernel_files import read_number, read_text

#: Cooling devices that work by slowing the cores, as opposed to fans.
_SLOWING = ("cpufreq", "thermal-cpufreq", "idle-", "thermal-idle", "Processor", "intel_powerclamp")
#: In these bits of `get_throttled`, a Raspberry Pi's firmware tells of the present.
_UNDER_VOLTAGE = 0b0001
_SLOWED = 0b1110


@dataclass(frozen=True)
class Thermals:
    """One reading of the machine's temperatures and throttling."""

    #: The temperature of each type of zone, such as `cpu-thermal`. If several zones have one type, the hottest counts.
    celsius: dict[str, float] = field(default_factory=dict)
    #: For each cause that this machine reports, whether it is slowing the cores now.
    throttled: dict[str, bool] = field(default_factory=dict)


def read_thermals(sysfs: Path) -> Thermals:
    """A sensor may take milliseconds to answer."""
    found = Thermals()
    for zone in sysfs.glob("class/thermal/thermal_zone*"):
        if (thousandths := read_number(zone / "temp")) is not None:
            name = read_text(zone / "type") or zone.name
            found.celsius[name] = max(thousandths / 1000, found.celsius.get(name, -273.0))
    devices = sysfs.glob("class/thermal/cooling_device*")
    slowing = [device for device in devices if read_text(device / "type").startswith(_SLOWING)]
    if states := [read_number(device / "cur_state") for device in slowing]:
        found.throttled["kernel"] = any((state or 0) > 0 for state in states)
    found.throttled.update(_read_pi_firmware(sysfs))
    return found


def _read_pi_firmware(sysfs: Path) -> dict[str, bool]:
    """A Raspberry Pi's firmware slows the cores without the kernel's knowledge.

    The sensor `rpi_volt` tells whether the voltage has dipped in the last two seconds. Only `get_throttled`, which
    current kernels lack, also tells of slowing for heat.
    """
    causes = {}
    for file in sysfs.glob("devices/platform/soc*/*firmware/get_throttled"):
        if (bits := read_number(file, 16)) is not None:
            causes["firmware"] = bool(bits & _SLOWED)
            causes["under_voltage"] = bool(bits & _UNDER_VOLTAGE)
    for sensor in sysfs.glob("class/hwmon/hwmon*"):
        if read_text(sensor / "name") == "rpi_volt" and (alarm := read_number(sensor / "in0_lcrit_alarm")) is not None:
            causes["under_voltage"] = bool(alarm) or causes.get("under_voltage", False)
    return causes
