// Flows as a CSV file in which no cell can become a formula.

const FIELDS = [
  "score",
  "anomalous",
  "timestamp",
  "proto",
  "src_ip",
  "src_port",
  "dest_ip",
  "dest_port",
  "icmp_type",
  "icmp_code",
  "vlan",
  "tunnel_id",
  "flow_id",
  "window",
  "community_id",
];
const BYTE_ORDER_MARK = "\ufeff"; // without it, Excel reads UTF-8 as a legacy code page
// Where the list separator is ";" or a tab, a spreadsheet starts a new cell there, quotes or not.
const FORMULA = /(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])/g;
const SPECIAL = /[",;\t\r\n]/;

function cell(value) {
  if (typeof value !== "string") return Array.isArray(value) ? value.join(" ") : (value ?? "");
  const text = value.replace(FORMULA, "$1'");
  return SPECIAL.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** `fileOf` names the file in which a flow's head ended. */
export function csvOf(flows, fileOf) {
  const detectors = Object.keys(flows[0]?.scores ?? {});
  const lines = flows.map((flow) => {
    const values = FIELDS.map((name) => flow[name]);
    for (const name of detectors) values.push(flow.scores[name]);
    values.push(flow.reasons.map((reason) => reason.text).join(" | "), fileOf(flow));
    return values.map(cell).join();
  });
  const header = [...FIELDS, ...detectors, "reasons", "file"].join();
  return new Blob([BYTE_ORDER_MARK, [header, ...lines, ""].join("\r\n")], { type: "text/csv" });
}
