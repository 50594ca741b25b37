// IP addresses as keys: strings that sort as the addresses do, IPv4 first.

const IPV4 = /^(0|[1-9]\d{0,2})\.(0|[1-9]\d{0,2})\.(0|[1-9]\d{0,2})\.(0|[1-9]\d{0,2})$/;

/** The version's digit, then the address in hex. Null if `text` is no address. */
export function addressKey(text) {
  const parts = IPV4.exec(text);
  if (parts) {
    let number = 4;
    for (let at = 1; at <= 4; at++) number = parts[at] > 255 ? NaN : number * 256 + +parts[at];
    return Number.isNaN(number) ? null : number.toString(16);
  }
  const url = `http://[${text}]`;
  if (!/^[\da-f:.]+$/i.test(text) || !URL.canParse(url)) return null;
  const halves = new URL(url).hostname.slice(1, -1).split("::");
  const [left, right = []] = halves.map((half) => (half ? half.split(":") : []));
  const groups = [...left, ...Array(8 - left.length - right.length).fill(""), ...right];
  return `6${groups.map((group) => group.padStart(4, "0")).join("")}`;
}

/** The lowest and highest key of an address or subnet, or null. */
export function subnetKeys(text) {
  const [, address, prefix] = /^\[?([^/\]]+)\]?(?:\/(\d{1,3}))?$/.exec(text) ?? [];
  const key = address && addressKey(address);
  if (!key) return null;
  const bits = (key.length - 1) * 4;
  if (prefix > bits) return null;
  const hosts = (1n << BigInt(bits - (prefix ?? bits))) - 1n;
  const number = BigInt(`0x${key}`);
  return [(number & ~hosts).toString(16), (number | hosts).toString(16)];
}
