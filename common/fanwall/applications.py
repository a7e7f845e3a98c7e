"""The applications that a profile can name."""

from fanwall.headers import ENUMS

APPLICATIONS = {
    name.lower().replace("_", "-"): number
    for name, number in ENUMS["application_t"].items()
    if number
}
