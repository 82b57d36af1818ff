"""Prompts in five kinds of text. The prose is model-written, and the code is Python's own."""

import inspect
import json
import pydoc_data.topics
import re
import uuid
from functools import cache
from importlib import import_module

MODULES = "argparse", "asyncio.base_events", "dataclasses", "email.message", "tarfile", "zipfile"

ENGLISH = """
The parcel arrived two days late, and the box had been opened somewhere along the way.
Could you tell me whether the warranty still covers a cracked screen?
We walked down to the harbour before breakfast and watched the boats come in.
Please summarise the following report for a reader who has no time for the details.
Revenue rose by 4.2% in the third quarter, although margins narrowed in Europe.
My grandmother kept bees, and she always said that they knew when a storm was coming.
The committee postponed its decision until the engineers had inspected the bridge.
I was charged twice for the same order, and nobody has answered my messages.
Stir the onions over a low heat until they are soft, then add the rice and a little wine.
Patients who took the drug for twelve weeks reported fewer headaches than the others.
The tenant shall give written notice at least thirty days before leaving the premises.
It was the best concert I've been to in years, even with the rain!
"""

ITALIAN = """
Il pacco è arrivato con due giorni di ritardo e la scatola era già stata aperta.
Potrebbe dirmi se la garanzia copre ancora la rottura dello schermo?
Siamo scesi al porto prima di colazione per guardare le barche che rientravano.
Riassumi la seguente relazione per un lettore che non ha tempo per i dettagli.
Nel terzo trimestre i ricavi sono cresciuti del 4,2%, benché i margini si siano ridotti.
Mia nonna allevava le api e diceva sempre che sentivano arrivare il temporale.
La commissione ha rinviato la decisione in attesa del sopralluogo degli ingegneri.
Mi avete addebitato due volte lo stesso ordine e nessuno risponde ai miei messaggi.
Fate appassire la cipolla a fuoco basso, poi unite il riso e sfumate con un po' di vino.
I pazienti trattati per dodici settimane hanno riferito meno episodi di emicrania.
Il conduttore è tenuto a dare disdetta scritta almeno trenta giorni prima del rilascio.
È stato il concerto più bello degli ultimi anni, nonostante la pioggia!
Il treno regionale per Bologna partirà dal binario sette anziché dal binario tre.
Per reimpostare la password, apri le impostazioni e scegli la voce Sicurezza.
Le temperature resteranno sopra la media stagionale fino a giovedì su tutta la penisola.
La biblioteca comunale rimarrà chiusa per inventario durante la prima settimana di agosto.
Vorrei prenotare un tavolo per sei persone, possibilmente all'aperto.
L'affresco, attribuito a un allievo di Giotto, fu riscoperto durante i restauri.
"""

CHINESE = """
包裹晚到了两天。外面的箱子在路上已经被人打开过。
请问屏幕摔坏了还在保修范围之内吗。
我们早饭前走到港口去看渔船回来。
请为没有时间了解细节的读者总结下面这份报告。
第三季度收入增长了4.2%。不过欧洲市场的利润率有所下降。
我奶奶以前养蜜蜂。她总说蜜蜂知道暴风雨什么时候来。
委员会决定等工程师检查完大桥以后再作讨论。
同一个订单被扣了两次款。我发的消息一直没有人回复。
先用小火把洋葱炒软。然后加入米饭和少许料酒。
连续服药十二周的患者头痛次数明显减少。
承租人应当在搬离房屋前至少三十天书面通知出租人。
虽然下着大雨。这仍然是我这几年听过的最好的音乐会。
开往上海的列车改在七号站台发车。
如果需要重置密码。请打开设置并选择安全选项。
预计到星期四为止全国大部分地区气温仍将偏高。
市图书馆将在八月的第一周闭馆整理藏书。
"""


def sentences(source, joiner, draw, size):
    lines, text = source.strip().splitlines(), ""
    while len(text) < size:
        text += draw.choice(lines) + joiner
    return text[:size]


def excerpt(source, draw, size):
    start = draw.randrange(max(1, len(source) - size))
    return source[start : start + size]


@cache
def manual():
    return re.sub(r"\s+", " ", " ".join(pydoc_data.topics.topics.values()))


@cache
def source_of(module):
    return inspect.getsource(import_module(module))


def english(draw, size):
    if draw.random() < 0.5:
        return excerpt(manual(), draw, size)
    return sentences(ENGLISH, " ", draw, size)


def records(draw, size):
    """Each document has its own choice of fields and of indentation."""
    makers = {
        "id": lambda: str(uuid.UUID(int=draw.getrandbits(128))),
        "amount": lambda: round(draw.uniform(0, 5000), 2),
        "created_at": lambda: f"2026-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}T09:30:00Z",
        "tags": lambda: draw.sample(ENGLISH.split(), 3),
        "comment": lambda: sentences(ENGLISH, " ", draw, 60),
        "position": lambda: [round(draw.uniform(-90, 90), 5) for _ in range(2)],
        "active": lambda: draw.random() < 0.5,
    }
    names = draw.sample(sorted(makers), draw.randint(3, 6))
    rows = [{name: makers[name]() for name in names} for _ in range(size // 50 + 1)]
    return json.dumps(rows, indent=draw.choice([None, 2]))[:size]


KINDS = {  # from a `random.Random` and a size in characters to a text
    "English": english,
    "Italian": lambda draw, size: sentences(ITALIAN, " ", draw, size),
    "code": lambda draw, size: excerpt(source_of(draw.choice(MODULES)), draw, size),
    "JSON": records,
    "Chinese": lambda draw, size: sentences(CHINESE, "", draw, size // 3),
}
