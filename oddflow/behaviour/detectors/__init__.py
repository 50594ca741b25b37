"""Every detector. Where two give the same score, the earlier one titles the incident."""

from oddflow.behaviour.detectors import (
    beacons,
    dns,
    floods,
    flow_models,
    guessing,
    harmless,
    relationships,
    scans,
    volume,
)

DETECTORS = (
    scans.PORT_SCAN,
    scans.SWEEP,
    scans.BLOCK_SCAN,
    guessing.GUESSING,
    guessing.SPRAYING,
    floods.FLOOD,
    floods.DISTRIBUTED_FLOOD,
    dns.TUNNEL,
    dns.GENERATED_NAMES,
    volume.UPLOAD,
    volume.DOWNLOAD,
    relationships.FIRST_USE,
    beacons.CALL_BEACON,
    beacons.FLOW_BEACON,
    beacons.INNER_BEACON,
    beacons.PERSISTENT,
    volume.LONG_CONNECTION,
    beacons.CHATTY,
    flow_models.ODD_FLOWS,
    flow_models.ODD_PROBES,
    flow_models.UPDATED_CLIENT,
    flow_models.ODD_HOST,
    relationships.NEW_SERVICE,
    relationships.NEW_PEER,
    relationships.NEW_DEVICE,
    harmless.SERVICE_DOWN,
    harmless.PROBING,
    harmless.START_UP,
)
BY_KIND = {detector.kind: detector for detector in DETECTORS}
WINDOWS = tuple(dict.fromkeys(detector.window for detector in DETECTORS))
