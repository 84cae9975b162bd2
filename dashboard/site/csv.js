// A table as a CSV file, written as the command line writes it.

/** Text is marked so that no spreadsheet takes it for a formula. @param {string | number | undefined} value */
function cell(value = "") {
  if (typeof value === "number") return String(value);
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** @param {string} name @param {(string | number | undefined)[][]} rows */
export function saveCsv(name, rows) {
  const file = new Blob(rows.map((row) => `${row.map((value) => cell(value)).join(",")}\n`), { type: "text/csv" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
