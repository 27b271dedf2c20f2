"""What the analyser knows about English, beyond the stemmer."""

# Words that say little about a subject. They are indexed, but a query uses them only when it
# has no other word.
_STOP_WORDS = """
a about after again all also am an and any are as at be because been before being both but by
can could d did didn do does doesn doing don during each for from had has have having he her
here hers herself him himself his how i if in into is isn it its itself just ll m me might more
most much many my myself no nor not of off on once only or other our ours out over own re s same
shall she should so some such t than that the their theirs them themselves then there these
they this those through to too until up us ve very was wasn we were what when where which while
who whom whose why will with would you your yours yourself please tell
"""

# A stemmer strips endings, so it cannot tell that "bought" answers "buy". Forms that are
# as often another word ("left", "saw", "rose", "bit") are left out.
_IRREGULAR = """
become:became begin:began,begun blow:blew,blown break:broke,broken bring:brought build:built
buy:bought catch:caught child:children choose:chose,chosen come:came deal:dealt dig:dug
draw:drew,drawn drink:drank,drunk drive:drove,driven eat:ate,eaten fall:fell,fallen feed:fed
feel:felt fight:fought find:found fly:flew,flown foot:feet forget:forgot,forgotten
freeze:froze,frozen get:got,gotten give:gave,given go:went,gone,goes grow:grew,grown hang:hung
hear:heard hide:hid,hidden hold:held keep:kept know:knew,known learn:learnt lend:lent lose:lost
make:made man:men mean:meant meet:met mouse:mice pay:paid person:people ride:rode,ridden run:ran
say:said see:seen seek:sought sell:sold send:sent shake:shook shoot:shot sing:sang,sung sit:sat
sleep:slept speak:spoke,spoken spend:spent stand:stood steal:stole,stolen swim:swam,swum
take:took,taken teach:taught tell:told think:thought throw:threw,thrown tooth:teeth
understand:understood wake:woke,woken wear:wore,worn wife:wives win:won woman:women
write:wrote,written
"""

# A question about a conversation uses these to point at it, and seldom as its subject.
_SPEECH_WORDS = """
ask chat conversation discuss discussion mention recall remember remind say summarize summarise
summary talk
"""

_MONTHS = "january february march april may june july august september october november december"

_TIME_WORDS = """
yesterday today tonight tomorrow ago last next recently week weeks weekend month months year years
monday tuesday wednesday thursday friday saturday sunday
"""

STOP_WORDS = frozenset(_STOP_WORDS.split())
SPEECH_WORDS = frozenset(_SPEECH_WORDS.split())
BASE_FORMS = {
    form: base
    for base, forms in (entry.split(":") for entry in _IRREGULAR.split())
    for form in forms.split(",")
}
MONTHS = tuple(_MONTHS.split())
TIME_WORDS = frozenset(_TIME_WORDS.split()) | frozenset(MONTHS) - {"may"}
