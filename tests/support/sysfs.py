"""Made-up sysfs trees."""

A55, A76 = 0x412FD050, 0x414FD0B0


def write(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).with_suffix(".new").write_text(f"{value}\n")
        (root / name).with_suffix(".new").replace(root / name)
    return root


def core(number, part, capacity, kilohertz=1_800_000):
    folder = f"devices/system/cpu/cpu{number}"
    return {
        f"{folder}/regs/identification/midr_el1": f"0x{part:016x}",
        f"{folder}/cpu_capacity": capacity,
        f"{folder}/cpufreq/cpuinfo_max_freq": kilohertz,
    }


def zone(number, kind, celsius):
    folder = f"class/thermal/thermal_zone{number}"
    return {f"{folder}/type": kind, f"{folder}/temp": round(celsius * 1000)}


def voltage_alarm(number, name, is_raised):
    folder = f"class/hwmon/hwmon{number}"
    return {f"{folder}/name": name, f"{folder}/in0_lcrit_alarm": int(is_raised)}


def cooling(number, kind, state):
    folder = f"class/thermal/cooling_device{number}"
    return {f"{folder}/type": kind, f"{folder}/cur_state": state}
