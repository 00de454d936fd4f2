const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  js.configs.recommended,
  { files: ["fixtures/**", "tests/**"], languageOptions: { globals: globals.node } },
  { files: ["fixtures/**/*.js"], languageOptions: { sourceType: "commonjs" } },
  { files: ["crates/**", "tests/**"], languageOptions: { globals: globals.browser } },
];
