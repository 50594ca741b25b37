// Numbers, times and addresses as people read them. Times are UTC, as in the API.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];
const MODELS = { disenmamba: "DisenMamba", freeup: "FreeUp", neighbours: "Neighbours" };
const DETECTORS = {
  ...MODELS,
  fan_out: "Scan or sweep",
  rate: "Flood",
  beacon: "Beacon",
  guessing: "Password guessing",
  upload: "Large upload",
  download: "Download",
  long_connection: "Long connection",
  dns_tunnel: "DNS tunnel",
  dga: "Generated names",
  relationship: "First use",
  new_service: "New service",
  new_destination: "New destination",
  new_device: "New device",
  service_down: "Service down",
  internet_probing: "Internet probing",
  start_up: "Start-up",
};
const PLACE = /^(packet \d+|in a later window)[^,]*, /; // how a reason begins

export const count = (number) => whole.format(number);
export const compact = (number) => short.format(number);
export const percent = (share) => `${rough.format(share * 100)}%`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capitalised(text).replace(/\.?$/, ".");
export const DETECTOR_OPTIONS = Object.entries(DETECTORS);
export const detectorName = (name) => DETECTORS[name] ?? capitalised(name.replaceAll("_", " "));
export const signName = (name) => (name in MODELS ? "Odd packets" : detectorName(name));

export const odds = (share) => `1 in ${rough.format(1 / share)}`;

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(+bytes.toPrecision(3), 1)) / 3));
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${rough.format(seconds)} s`;
  const [unit, length] = UNITS.find(([, length]) => seconds >= 2 * length) ?? UNITS.at(-1);
  return `${count(seconds / length)} ${unit}`;
}

export const dateTime = (timestamp) => timestamp.slice(0, 19).replace("T", " ");
export const unixTime = (timestamp) => Date.parse(`${timestamp.slice(0, 23)}Z`) / 1000;
export const unixDateTime = (seconds) => dateTime(new Date(seconds * 1000).toISOString());
export const clock = (unixSeconds) => unixDateTime(unixSeconds).slice(11, 16);

export function endpoint(address, port) {
  if (port == null) return address;
  return address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`;
}

export const source = (flow) => endpoint(flow.src_ip, flow.src_port);
export const destination = (flow) =>
  endpoint(flow.dest_ip, flow.dest_port) +
  (flow.icmp_type == null ? "" : ` type ${flow.icmp_type}`);

/** An incident's summary as its first clause and the rest. */
export function headline(summary) {
  const [title, mark, rest] = summary.split(/([;.]) (.*)/s);
  return [title, rest && `${mark === ";" ? capitalised(rest) : rest}.`];
}

/** Reasons on one line. */
export const brief = (reasons) => reasons.map((text) => text.replace(PLACE, "")).join(" · ");
