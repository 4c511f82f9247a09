"""`llmft report`: reads run folders, and writes one HTML page. `page.js` draws that page from its embedded JSON."""
