"""Stands in for systemctl, systemd-run and nvidia-smi on the machine around a fake card."""

from subprocess import CompletedProcess

import pynvml

from tests.devices.mig.fake_card import Refusal, require, slices_of

CONSOLE = frozenset({"multi-user.target", "ssh.service", "nvargus-daemon.service"})
DESKTOP = frozenset({"graphical.target", "gdm.service"})
_ALIASES = {"display-manager.service": "gdm.service"}


class Host:
    def __init__(self, card):
        self.card = card
        self.enabled_units = set(CONSOLE)
        self.keeper_hangs = False
        self.starting = set()
        self.commands = []
        self.boot()

    def boot(self, *, desktop=True):
        self.card.reboot()
        self.units, self.environment = {}, {}
        for unit in sorted(self.enabled_units | (DESKTOP if desktop else set())):
            self.start(unit)

    @property
    def holders(self):
        return [unit for unit in self.units if unit.startswith("schedd-keeper-")]

    @property
    def services(self):
        return set(self.units) - set(self.holders)

    def start(self, unit):
        card, pid = self.card, 0
        screens = [c for i in card.instances if i.profile.graphics for c in i.computes]
        if card.thor and (screens or not card.enabled) and unit not in self.units:
            if unit == "gdm.service":
                self.desktop_environment = dict(self.environment)
                pid = card.launch("Xorg", next(iter(screens), None), graphics=True)
            elif unit == "nvargus-daemon.service":
                pid = card.launch("nvargus-daemon", next(iter(screens), None))
        self.units.setdefault(unit, pid)

    def stop(self, unit):
        self.card.end(self.units.pop(unit, 0))

    def run(self, command, **options):
        """In place of `subprocess.run`."""
        assert options["timeout"]
        self.commands.append(" ".join(command))
        program = getattr(self, command[0].replace("-", "_"))
        try:
            return CompletedProcess(command, 0, program(*command[1:]) or "", "")
        except Refusal as refusal:
            return CompletedProcess(command, refusal.code, "", f"error {refusal.code}")

    def systemctl(self, verb, *arguments):
        names = [_ALIASES.get(word, word) for word in arguments if not word.startswith("--")]
        if verb == "list-units":
            rows = [f"{unit} loaded active running A unit" for unit in self.units]
            return "\n".join([*rows, "broken.service loaded failed failed A unit\n"])
        if verb == "list-dependencies":
            return "\n  ".join(self.enabled_units)
        if verb == "set-environment":
            return self.environment.update(name.split("=") for name in names)
        if verb == "unset-environment":
            self.environment = {k: v for k, v in self.environment.items() if k not in names}
            return None
        (unit,) = names
        if verb == "show" and "--property=MainPID" in arguments:
            return f"{self.units.get(unit, 0)}\n"
        if verb == "show" and unit in self.starting:
            return "activating\n"
        if verb == "show":
            return "active\n" if unit in self.units else "inactive\n"
        self.card.change(f"{verb} {'keeper' if unit in self.holders else unit}")
        if verb == "isolate":
            for other in self.services - self.enabled_units:
                self.stop(other)
            for other in self.enabled_units:
                self.start(other)
        else:
            {"start": self.start, "stop": self.stop}[verb](unit)
        return None

    def systemd_run(self, *arguments):
        options = dict(word[2:].split("=", 1) for word in arguments if "=" in word)
        assert "--property=IgnoreOnIsolate=yes" in arguments
        self.card.change("start keeper")
        uuid = options["setenv"].removeprefix("CUDA_VISIBLE_DEVICES=")
        (compute,) = (compute for compute in self.card.computes if compute.uuid == uuid)
        first = not any(other.pids for other in self.card.computes)
        require(first and not self.keeper_hangs and options["unit"] not in self.units, 1)
        self.units[options["unit"]] = self.card.launch("python", compute)

    def nvidia_smi(self, *arguments):
        self.card.open_clients += 1
        try:
            return self._smi(list(arguments))
        finally:
            self.card.open_clients -= 1

    def _smi(self, arguments):
        card = self.card
        match arguments:
            case ["-i", "0", "-pm", "1"]:
                card.set_persistence()
            case ["-i", "0", "-mig", mode]:
                if card.set_mode(mode == "1") == pynvml.NVML_ERROR_IN_USE:
                    return _PENDING
            case ["mig", "-i", "0", "-lgip" | "-lgipp" | "-lgi" as listing]:
                require(card.root, pynvml.NVML_ERROR_NO_PERMISSION)
                return self._listing(listing)
            case ["mig", "-i", "0", "-cgi", profile_id]:
                card.create_instance(int(profile_id))
            case ["mig", "-i", "0", "-gi", instance_id, "-cci", *size]:
                instance = card.by_id(int(instance_id))
                slices = int(size[0].partition("c.")[0]) if size else slices_of(instance.profile)
                card.create_compute(instance, slices)
            case ["mig", "-i", "0", "-gi", instance_id, "-dci"]:
                instance = card.by_id(int(instance_id))
                for compute in list(instance.computes):
                    card.destroy_compute(instance, compute)
            case ["mig", "-i", "0", "-gi", instance_id, "-dgi"]:
                card.destroy_instance(card.by_id(int(instance_id)))
            case _:
                raise Refusal(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return "All done.\n"

    def _listing(self, listing):
        profiles, instances = self.card.profiles, self.card.instances
        if listing == "-lgip":
            return "".join(_PROFILE_ROWS.format(p) for p in profiles)
        if listing == "-lgipp":
            return "".join(_PLACEMENT_ROW.format(p, p.placements[0]) for p in profiles)
        require(instances, pynvml.NVML_ERROR_NOT_FOUND)
        return "".join(_INSTANCE_ROW.format(instance) for instance in instances)


_PENDING = (
    "Warning: MIG mode is in pending enable state for GPU 00000000:01:00.0:"
    "In use by another client\nAll done.\n"
)
_PROFILE_ROWS = (
    "|   0  MIG {0.name:<14} {0.id:>3}     1/1      0.00       No     {0.sms:>2}     1     1   |\n"
    "|                                                               1     1     1   |\n"
)
_PLACEMENT_ROW = "GPU  0 Profile ID {0.id:>2} Placement : {{{1.start}}}:{1.size}\n"
_INSTANCE_ROW = "|   0  MIG {0.profile.name:<14} {0.profile.id:>3} {0.id:>8}      {0.placement} |\n"
