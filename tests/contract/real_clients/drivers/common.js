// What the drivers share. A driver opens its client in Chromium and prints one line, then
// answers each line of JSON on its input, {action, ...options}, with one line of JSON.
const net = require('node:net');
const { spawn } = require('node:child_process');
const readline = require('node:readline');
const { chromium } = require('playwright-core');

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function until(what, check, ms = 30000) {
  const deadline = Date.now() + ms;
  while (Date.now() < deadline) {
    const value = await check();
    if (value) return value;
    await sleep(50);
  }
  throw new Error(`timed out waiting for ${what}`);
}

// Opens a page that can reach only the given origins: the clients call the AI Horde and
// other outside services by default. The filter is a DevTools handler, not page.route(),
// because page.route() answers CORS preflights itself and would hide a server that cannot.
async function openPage(allowedUrls, refuse = () => false) {
  const allowed = allowedUrls.map((url) => new URL(url));
  const resolvable = allowed.map((url) => `EXCLUDE ${url.hostname}`).join(', ');
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM,
    args: ['--disable-background-networking', `--host-resolver-rules=MAP * ~NOTFOUND, ${resolvable}`],
  });
  const page = await browser.newPage({ viewport: { width: 1280, height: 800 }, reducedMotion: 'reduce' });
  const devtools = await page.context().newCDPSession(page);
  devtools.on('Fetch.requestPaused', ({ requestId, request }) => {
    const url = new URL(request.url);
    const pass = allowed.some(({ origin }) => origin === url.origin) && !refuse(url);
    (pass
      ? devtools.send('Fetch.continueRequest', { requestId })
      : devtools.send('Fetch.failRequest', { requestId, errorReason: 'BlockedByClient' })
    ).catch(() => {}); // the page may have closed meanwhile
  });
  await devtools.send('Fetch.enable');
  return { browser, page };
}

function freePort() {
  return new Promise((resolve) => {
    const probe = net.createServer().listen(0, '127.0.0.1', () => {
      const { port } = probe.address();
      probe.close(() => resolve(port));
    });
  });
}

// Starts a SillyTavern server and resolves once it listens. It dies with the driver.
async function startTavern(dir, args) {
  const child = spawn(process.execPath, ['server.js', ...args], { cwd: dir, stdio: ['ignore', 'pipe', 'pipe'] });
  const tavern = { log: '', alive: () => child.exitCode === null, stop: () => child.kill('SIGKILL') };
  for (const pipe of [child.stdout, child.stderr]) pipe.on('data', (data) => { tavern.log += data; });
  process.on('exit', tavern.stop);
  await until('SillyTavern to start', () => {
    if (!tavern.alive()) throw new Error(`SillyTavern exited:\n${tavern.log}`);
    return tavern.log.includes('is listening on');
  }, 240000);
  return tavern;
}

// Page actions for both SillyTavern versions. Most controls sit in closed drawers, so they
// are set through the page's own jQuery, which fires the same handlers as typing.
function tavernControls(page) {
  const click = (selector) => page.evaluate((s) => document.querySelector(s).click(), selector);
  let replyIndex = 0;
  return {
    click,
    set: (selector, value) => page.evaluate(([s, v]) => {
      if (!$(s).length) throw new Error(`no control ${s}`);
      (typeof v === 'boolean' ? $(s).prop('checked', v) : $(s).val(v)).trigger('input').trigger('change');
    }, [selector, value]),
    collectErrors: () => page.evaluate(() => {
      window.shownErrors = [];
      new MutationObserver(() => {
        for (const toast of document.querySelectorAll('.toast-error:not([data-seen])')) {
          toast.dataset.seen = '1';
          window.shownErrors.push(toast.innerText.replace(/\s+/g, ' ').trim());
        }
      }).observe(document.body, { childList: true, subtree: true });
    }),
    async say({ message }) {
      await page.evaluate(() => { window.shownErrors.length = 0; });
      replyIndex = await page.locator('#chat .mes').count() + 1;
      await page.fill('#send_textarea', message);
      await until('the message to be sent', async () => { // clicks are ignored just after a reply
        if (await page.inputValue('#send_textarea')) await click('#send_but');
        await sleep(300);
        return await page.locator('#chat .mes').count() >= replyIndex;
      });
    },
    look: () => page.evaluate((index) => ({
      busy: $('#mes_stop').is(':visible') || !$('#send_but').is(':visible'),
      reply: document.querySelectorAll('#chat .mes .mes_text')[index]?.innerText.trim() ?? '',
      errors: window.shownErrors,
    }), replyIndex),
    stop: () => click('#mes_stop'),
  };
}

const CHARACTER = {
  ch_name: 'Odile', description: 'Odile runs the harbour ticket office.', first_mes: 'Good morning. Where to?',
  personality: '', scenario: '', mes_example: '', creator_notes: '', tags: '', talkativeness: '0.5', fav: 'false',
};

async function serve(open) {
  const actions = await open({ server: process.argv[2] });
  console.log('{}');
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const { action, ...options } = JSON.parse(line);
    const answer = await actions[action](options).catch((error) => ({ problem: error.stack }));
    console.log(JSON.stringify(answer ?? {}));
  }
  await actions.close();
  process.exit();
}

module.exports = { CHARACTER, freePort, openPage, serve, sleep, startTavern, tavernControls, until };
