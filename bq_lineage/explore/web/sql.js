// SQL syntax highlighting. A token that the patterns do not match is displayed as plain text.

const SQL_KEYWORDS = `ALL AND AS ASC BEGIN BETWEEN BY CALL CASE CREATE CROSS DECLARE DELETE DESC DISTINCT DROP ELSE END EXCEPT
  EXECUTE EXISTS FROM FULL GROUP HAVING IF IN INNER INSERT INTO IS JOIN LEFT LIKE LIMIT MATCHED MERGE NOT NULL ON OR ORDER
  OUTER OVER PARTITION QUALIFY REPLACE RIGHT SELECT SET TABLE THEN UNION UNNEST UPDATE USING VALUES VIEW WHEN WHERE WITH`;

const SQL_TOKEN_PATTERN = new RegExp(
  [
    /(?<comment>(?:--|#).*|\/\*[^]*?(?:\*\/|$))/.source,
    /(?<string>'''[^]*?(?:'''|$)|"""[^]*?(?:"""|$)|'(?:\\.|[^'\\\n])*'?|"(?:\\.|[^"\\\n])*"?)/.source,
    /(?<identifier>`[^`\n]*`?)/.source,
    `(?<keyword>\\b(?:${SQL_KEYWORDS.split(/\s+/).join("|")})\\b)`,
  ].join("|"),
  "gi",
);
const MAX_HIGHLIGHTED_CHARS = 200_000;

/** Render `sql` with line numbers. Leading blank lines are omitted but counted, so the numbers match `expressions`. */
function highlightSql(sql) {
  const lines = [[]];
  const appendText = (text, tokenType) =>
    text.split("\n").forEach((part, index) => {
      if (index > 0) lines.push([]);
      if (part) lines.at(-1).push(tokenType ? createHtml("span", { class: tokenType }, part) : part);
    });
  let offset = 0;
  for (const match of sql.slice(0, MAX_HIGHLIGHTED_CHARS).matchAll(SQL_TOKEN_PATTERN)) {
    const tokenType = Object.keys(match.groups).find((name) => match.groups[name]);
    appendText(sql.slice(offset, match.index));
    appendText(match[0], tokenType);
    offset = match.index + match[0].length;
  }
  appendText(sql.slice(offset).trimEnd());
  const blankLineCount = sql.match(/^\s*/)[0].split("\n").length - 1;
  const renderLine = (parts, index) => createHtml("span", { class: "line", "data-line": index + 1 }, parts, "\n");
  return createHtml("pre", {}, lines.map(renderLine).slice(blankLineCount));
}
