// Drives SillyTavern 1.10.0. Modes: ooba-ws, ooba, kobold, kobold-sse.
// A key ticks "Use Mancer", the only way in which this version sends one.
const fs = require('node:fs');
const path = require('node:path');
const { CHARACTER, freePort, openPage, serve, sleep, startTavern, tavernControls, until } = require('./common');

const dir = path.dirname(require.resolve('sillytavern-legacy/package.json'));

// The defaults listen on every interface, open a browser and select the AI Horde.
function prepare(port, server) {
  const config = { port, listen: false, autorun: false, whitelistMode: true, whitelist: ['127.0.0.1'], enableExtensions: true, skipContentCheck: true };
  fs.writeFileSync(path.join(dir, 'config.conf'), `module.exports = ${JSON.stringify(config)};`);
  const settings = JSON.parse(fs.readFileSync(path.join(dir, 'default/settings.json')));
  Object.assign(settings, { firstRun: false, username: 'Sam', main_api: 'kobold', api_server: server, api_server_textgenerationwebui: server });
  settings.power_user.auto_connect = false;
  fs.writeFileSync(path.join(dir, 'public/settings.json'), JSON.stringify(settings));
  fs.rmSync(path.join(dir, 'secrets.json'), { force: true });
  for (const folder of ['public/characters', 'public/chats']) {
    fs.rmSync(path.join(dir, folder), { recursive: true, force: true });
    fs.mkdirSync(path.join(dir, folder));
  }
}

async function open({ server }) {
  const port = await freePort();
  prepare(port, server);
  const tavern = await startTavern(dir, ['--disableCsrf']);
  const home = `http://127.0.0.1:${port}`;
  await fetch(`${home}/createcharacter`, { method: 'POST', body: new URLSearchParams(CHARACTER) });
  const { browser, page } = await openPage([home], (url) => /^\/(generate_)?horde/.test(url.pathname));
  const ui = tavernControls(page);
  await page.goto(home, { timeout: 90000 });
  await page.waitForSelector('.character_select', { state: 'attached', timeout: 90000 });
  await page.waitForLoadState('networkidle'); // generation fails until the extensions have loaded
  await ui.collectErrors();
  await until('the chat to open', async () => { // clicks are ignored while the page starts up
    await ui.click('.character_select');
    await sleep(1000);
    return page.locator('#chat').getByText(CHARACTER.first_mes).count();
  });

  async function connect({ server, mode, key = '', relaxed = true }) {
    await ui.set('#relaxed_api_urls', relaxed); // otherwise the path is replaced with /api
    let button = '#api_button';
    if (mode.startsWith('kobold')) {
      await ui.set('#main_api', 'kobold');
      await ui.set('#api_url_text', server);
      await ui.set('#streaming_kobold', mode === 'kobold-sse');
    } else {
      button = '#api_button_textgenerationwebui';
      await ui.set('#main_api', 'textgenerationwebui');
      await ui.set('#use-mancer-api-checkbox', Boolean(key));
      await ui.set('#api_key_mancer', key);
      await ui.set(key ? '#mancer_api_url_text' : '#textgenerationwebui_api_url_text', server);
      await ui.set('#streaming_url_textgenerationwebui', `${server.replace(/^http/, 'ws')}/v1/stream`);
      await ui.set('#streaming_textgenerationwebui', mode === 'ooba-ws');
    }
    await Promise.all([page.waitForResponse('**/getstatus'), ui.click(button)]);
    const status = () => page.evaluate(async () => (await import('/script.js')).online_status);
    const connected = await until('a connection', async () => await status() !== 'no_connection', 3000).catch(() => false);
    return { connected, status: await status() };
  }

  async function look() {
    if (!tavern.alive()) throw new Error(`SillyTavern exited:\n${tavern.log}`);
    return ui.look();
  }

  return { ...ui, connect, look, close: () => browser.close().finally(tavern.stop) };
}

serve(open);
